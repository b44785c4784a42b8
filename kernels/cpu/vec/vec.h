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

// Calls body(0), ..., body(Count - 1) with constants, so that arrays indexed by them stay in registers.
template <int Count, class Body>
KERNPROOF_INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, Count>());
}

// Lane i of the result is lane From(i) of a and b, taken as one vector.
template <auto From, class V>
KERNPROOF_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, From(I)...);
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

// Within each 128 bits, where it is cheapest: the lanes of the first or second half of a and of b, in turns.
template <int Half, class V>
KERNPROOF_INLINE V interleave(V a, V b) {
  constexpr int kAll = sizeof a / sizeof a[0], kPiece = 16 / sizeof a[0];
  return shuffle<[](int i) { return i % 2 * kAll + i / kPiece * kPiece + (Half * kPiece + i % kPiece) / 2; }>(a, b);
}

// Four vectors as one vector of bytes, in order and saturating.
KERNPROOF_INLINE I8 pack_bytes(I32 a, I32 b, I32 c, I32 d) {
  const I32 quads = I32(narrow(narrow(a, b), narrow(c, d)));
  return I8(shuffle<[](int i) { return i % (kLanes / 4) * 4 + i / (kLanes / 4); }>(quads, quads));
}

// What `narrow` made of two vectors, in order.
KERNPROOF_INLINE I8 in_order(I8 narrowed) {
  const auto octets = Vector<int64_t, kLanes / 2>(narrowed);
  return I8(shuffle<[](int i) { return i % (kLanes / 4) * 2 + i / (kLanes / 4); }>(octets, octets));
}

// Lane i of the result is the lanes of vectors[i], combined.
template <int Count = kLanes, class V, class Combine>
KERNPROOF_INLINE V reduce_each(const V* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kBit = Count / 2;
    const V a = reduce_each<kBit>(vectors, combine), b = reduce_each<kBit>(vectors + kBit, combine);
    return combine(shuffle<[](int i) { return i & kBit ? i + kLanes : i; }>(a, b),
                   shuffle<[](int i) { return i & kBit ? (i ^ kBit) + kLanes : i ^ kBit; }>(a, b));
  }
}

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
