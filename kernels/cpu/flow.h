// How a kernel's bytes come from memory and go back to it.
#pragma once

#include "tensor.h"
#include "vec/vec.h"

namespace kernproof {

// A call that reads and writes this many bytes pushes its own results out of the processor's caches.
constexpr int64_t kStreamFrom = 24 << 20;

// Where most of the bytes are results, memory's speed would then be the limit, so they stay cached for longer.
inline bool is_worth_streaming(const Tensor& from, const Tensor& to) {
  const int64_t least = to.nbytes() > from.nbytes() ? kStreamFrom * 4 / 3 : kStreamFrom;
  return to.stride(to.rank - 1) == 1 && from.nbytes() + to.nbytes() >= least;
}

// Into the second-level cache, which can wait for more lines at once than the first. The bytes need not exist.
KERNPROOF_INLINE void prefetch_bytes(const void* from, int64_t count, int64_t ahead = 0) {
  for (int64_t line = 0; line < count; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead + line), 0, 2);
  }
}

KERNPROOF_INLINE void prefetch_for_writing(const void* to, int64_t count) {
  for (int64_t line = 0; line < count; line += 64) __builtin_prefetch(static_cast<const char*>(to) + line, 1, 2);
}

struct Flow {
  int64_t ahead = 0;     // bytes from what is being read to what will be
  bool streams = false;  // non-temporal stores, which do not read their lines first; only within parallel_for

  KERNPROOF_INLINE void fetch(const void* from, int64_t count) const { prefetch_bytes(from, count, ahead); }

  template <class V>
  KERNPROOF_INLINE void put(void* to, V vector) const {
    if (streams && reinterpret_cast<uintptr_t>(to) % sizeof(I8) == 0) [[unlikely]]
      return stream(to, I8(vector));
    write_unaligned(to, vector);
  }
};

}  // namespace kernproof
