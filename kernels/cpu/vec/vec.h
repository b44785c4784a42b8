// The vector layer that kernels are written on: this library's primitives, and what is built from them.
#pragma once

#if defined(KERNPROOF_AVX512)
#include "vec/avx512.h"
#elif defined(KERNPROOF_AVX2)
#include "vec/avx2.h"
#elif defined(KERNPROOF_NEON)
#include "vec/neon.h"
#else
#include "vec/generic.h"
#endif
#include "vec/portable.h"

namespace kernproof {

KERNPROOF_INLINE F32 load(const float* from) { return read_unaligned<F32>(from); }
KERNPROOF_INLINE I32 load(const int32_t* from) { return read_unaligned<I32>(from); }
KERNPROOF_INLINE void store(float* to, F32 value) { write_unaligned(to, value); }
KERNPROOF_INLINE void store(int32_t* to, I32 value) { write_unaligned(to, value); }

// The first `count` lanes, for tails. They touch no memory past them, and the other lanes load as zero.
template <class T>
KERNPROOF_INLINE auto load(const T* from, int64_t count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}
template <class T, class V>
KERNPROOF_INLINE void store(T* to, V value, int64_t count) {
  T padded[kLanes];
  store(padded, value);
  std::memcpy(to, padded, count * sizeof(T));
}

template <class T>
KERNPROOF_INLINE float to_float(T value) {
  return load(&value, 1)[0];
}
template <class T>
KERNPROOF_INLINE T from_float(float value) {
  T result;
  store(&result, splat(value), 1);
  return result;
}

// If either is NaN, the result is b.
template <class V>
KERNPROOF_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
KERNPROOF_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

KERNPROOF_INLINE F32 abs(F32 value) { return F32(I32(value) & 0x7FFFFFFF); }
KERNPROOF_INLINE F32 to_floats(I32 value) { return __builtin_convertvector(value, F32); }

// Folds the lanes of any vector in halves. A set may overload the three below; with a NaN, their result is open.
template <class V, class Combine>
KERNPROOF_INLINE auto reduce(V value, Combine combine) {
  using T = std::remove_cvref_t<decltype(value[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
    if constexpr (sizeof(V) > 16) {
      return reduce(
          combine(__builtin_shufflevector(value, value, I...), __builtin_shufflevector(value, value, (I + kHalf)...)),
          combine);
    } else {
      static_assert(kHalf == 2, "lanes must have 32 bits");
      value = combine(value, __builtin_shufflevector(value, value, 2, 3, 0, 1));
      return T(combine(value, __builtin_shufflevector(value, value, 1, 0, 3, 2))[0]);
    }
  }(std::make_integer_sequence<int, kHalf>());
}
template <class V>
KERNPROOF_INLINE auto reduce_max(V value) {
  return reduce(value, [](auto a, auto b) KERNPROOF_INLINE_LAMBDA { return max(a, b); });
}
template <class V>
KERNPROOF_INLINE auto reduce_min(V value) {
  return reduce(value, [](auto a, auto b) KERNPROOF_INLINE_LAMBDA { return min(a, b); });
}
template <class V>
KERNPROOF_INLINE auto reduce_add(V value) {
  return reduce(value, [](auto a, auto b) KERNPROOF_INLINE_LAMBDA { return a + b; });
}

}  // namespace kernproof
