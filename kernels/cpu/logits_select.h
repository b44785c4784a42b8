// Finds the top of a row, by count or by mass, in linear time and without sorting.
#pragma once

#include <array>

#include "logits_row.h"

namespace kernproof {

// Writes the lanes of x that are chosen to `to`, in order, and returns how many. It may write a whole vector.
KERNPROOF_INLINE int compress(float* to, F32 x, I32 chosen) {
#if defined(KERNPROOF_AVX512)
  const uint32_t bits = lane_bits(chosen);
  store(to, F32(_mm512_maskz_compress_ps(bits, x)));
  return std::popcount(bits);
#elif defined(KERNPROOF_AVX2)
  static constexpr auto kLanesOfBits = [] {
    std::array<std::array<uint8_t, 8>, 256> table{};
    for (int bits = 0; bits < 256; ++bits)
      for (int lane = 0, count = 0; lane < 8; ++lane)
        if (bits >> lane & 1) table[bits][count++] = lane;
    return table;
  }();
  const uint32_t bits = lane_bits(chosen);
  store(to, F32(_mm256_permutevar8x32_ps(x, __m256i(load(kLanesOfBits[bits].data())))));
  return std::popcount(bits);
#else
  int count = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    to[count] = x[lane];
    count -= chosen[lane];
  }
  return count;
#endif
}

// Copies the values for which test(x) holds, which it must not for NaN. `to` may be `from`.
template <class T, class Test>
KERNPROOF_INLINE int64_t filter(const T* from, int64_t count, float* to, Test&& test) {
  int64_t kept = 0;
  for_each_vector(from, 0, count, kNan,
                  [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA { kept += compress(to + kept, x, test(x)); });
  return kept;
}

// Quickselect over weights: the fewest largest values whose weights reach `need`, or all of them. `values` is not
// empty, and `scratch` may be the same memory. Values equal to a pivot leave together, so ties make it quicker.
template <class Weight>
Cut select(const float* values, int64_t count, float* scratch, double need, Weight weight) {
  uint64_t state = 0;
  const auto any_value = [&] {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return values[(state >> 20) % count];
  };
  for (;; values = scratch) {
    const float a = any_value(), b = any_value(), c = any_value();
    const float pivot = max(min(a, b), min(max(a, b), c));
    const double above =
        sum_over(values, count, [&](F32 x) KERNPROOF_INLINE_LAMBDA { return x > pivot ? weight(x) : F32{}; });
    if (above >= need) {
      count = filter(values, count, scratch, [&](F32 x) KERNPROOF_INLINE_LAMBDA { return x > pivot; });
      continue;
    }
    int64_t ties = 0;
    count = filter(values, count, scratch, [&](F32 x) KERNPROOF_INLINE_LAMBDA {
      ties += std::popcount(lane_bits(x == pivot));
      return x < pivot;
    });
    const double each = weight(splat(pivot))[0];
    need -= above;
    if (need <= ties * each) return {pivot, std::clamp(int64_t(std::ceil(need / each)), int64_t(1), ties)};
    if (count == 0) return {pivot};
    need -= ties * each;
  }
}

// One thread's scratch for selections from rows of one width. Only as much is touched as a row has candidates.
class Selector {
 public:
  explicit Selector(int64_t width)
      : memory_(std::make_unique_for_overwrite<float[]>(2 * (width + kLanes))),
        candidates_(memory_.get()),
        scratch_(candidates_ + width + kLanes) {}

  // Exactly k tokens, for k from 1 to the width. The candidates then include them and all that are tied with them.
  template <class T>
  Cut top_k(const T* row, const Summary& summary, int64_t k) {
    // k chunks have a maximum this large, so the k-th token is no smaller.
    gather(row, summary, k <= summary.chunks ? kth_largest(summary.maxima.get(), summary.chunks, k).value : -kInfinity);
    return kth_largest(candidates_, count_, k);
  }

  // Top-p of the tokens from `lowest` up, right after `top_k` has found it.
  Cut top_p_of_top_k(float top, float lowest, float p) {
    count_ = filter(candidates_, count_, candidates_, [&](F32 x) KERNPROOF_INLINE_LAMBDA { return x >= lowest; });
    return reach(top, p * mass(candidates_, count_, top));
  }

  template <class T>
  Cut top_p(const T* row, const Summary& summary, float p) {
    const double total = mass(row, summary.width, summary.top);
    // The tokens below this weigh less than 1 - p together, however many they are.
    gather(row, summary, float(summary.top + std::log((1.0 - max(p, 0.0f)) * total / summary.width) - 0x1p-10));
    return reach(summary.top, p * total);
  }

 private:
  template <class T>
  void gather(const T* row, const Summary& summary, float lowest) {
    int64_t count = 0;
    for (int64_t chunk = 0; chunk < summary.chunks; ++chunk) {
      if (summary.maxima[chunk] < lowest) continue;
      count += filter(row + summary.begin(chunk), summary.end(chunk) - summary.begin(chunk), candidates_ + count,
                      [&](F32 x) KERNPROOF_INLINE_LAMBDA { return x >= lowest; });
    }
    count_ = count;
  }

  template <class T>
  static double mass(const T* run, int64_t count, float top) {
    return sum_over(run, count, [top](F32 x) KERNPROOF_INLINE_LAMBDA { return exp_without_overflow(x - top); });
  }

  Cut kth_largest(const float* values, int64_t count, int64_t k) {
    return select(values, count, scratch_, double(k), [](F32) KERNPROOF_INLINE_LAMBDA { return splat(1.0f); });
  }

  // The best token weighs 1, so asking for at least that keeps one.
  Cut reach(float top, double need) {
    return select(candidates_, count_, candidates_, max(need, 1.0),
                  [top](F32 x) KERNPROOF_INLINE_LAMBDA { return exp_without_overflow(x - top); });
  }

  std::unique_ptr<float[]> memory_;
  float *candidates_, *scratch_;
  int64_t count_ = 0;
};

}  // namespace kernproof
