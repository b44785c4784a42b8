// The processor's peak rate of 8-bit products, for the roofline. torch has a fast int8 product only with VNNI or AMX.
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

constexpr int kChains = 12;  // enough that none waits for itself

template <class Step>
KERNPROOF_INLINE void repeat(int64_t rounds, Step step) {
  I32 chains[kChains];
  unrolled<kChains>([&](auto i) KERNPROOF_INLINE_LAMBDA { chains[i] = kLaneNumbers + int(i); });
  for (int64_t round = 0; round < rounds; ++round)
    unrolled<kChains>([&](auto i) KERNPROOF_INLINE_LAMBDA { chains[i] = step(chains[i]), pin(chains[i]); });
  I32 all = {};
  unrolled<kChains>([&](auto i) KERNPROOF_INLINE_LAMBDA { all ^= chains[i]; });
  [[maybe_unused]] const volatile int32_t used = reduce_max(all);
}

// Each thread multiplies bytes in its registers. Returns how many products that made.
int64_t multiply_at_peak(int64_t rounds) {
  const int64_t threads = omp_get_max_threads();
  parallel_for(threads, kElementsPerThread, [&](int64_t, int64_t) {
    const I8 factors = I8(kLaneNumbers + int32_t(rounds));
#if defined(KERNPROOF_BYTE_DOT)
    if (has_byte_dot()) return repeat(rounds, [=](I32 sums) { return dot_bytes(sums, factors, factors); });
#endif
    repeat(rounds, [=](I32 bytes) { return I32(multiply_bytes(U8(bytes), factors)); });
  });
  return threads * rounds * kChains * int64_t(sizeof(I8));
}

}  // namespace

KERNPROOF_EXPORT(multiply_at_peak)

}  // namespace kernproof
