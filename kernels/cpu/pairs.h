// Neighbouring elements in the same lane of two vectors, which is how bfloat16 and nibbles lie in memory anyway.
#pragma once

#include "flow.h"

namespace kernproof {

struct Pairs {
  F32 first, second;
};

// Every other lane of a and then of b, from lane `Start`.
template <int Start>
KERNPROOF_INLINE F32 every_other(F32 a, F32 b) {
  return shuffle<[](int lane) { return 2 * lane + Start; }>(a, b);
}

// Lane i holds the elements 2i and 2i + 1.
template <class T>
KERNPROOF_INLINE Pairs load_pairs(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const U32 words = read_unaligned<U32>(from);
    return {F32(words << 16), F32(words & 0xFFFF0000)};
  } else {
    const F32 a = load(from), b = load(from + kLanes);
    return {every_other<0>(a, b), every_other<1>(a, b)};
  }
}

// The inverse of load_pairs. A NaN must have zeros in its low 16 bits, as one does that arithmetic made, or that came
// from a bfloat16: rounding would carry them into the exponent.
KERNPROOF_INLINE void store_pairs(BFloat16* to, Pairs pairs, Flow flow = {}) {
  auto rounded = [](F32 value) KERNPROOF_INLINE_LAMBDA { return U32(value) + 0x7FFF + (U32(value) >> 16 & 1); };
  flow.put(to, rounded(pairs.first) >> 16 | (rounded(pairs.second) & 0xFFFF0000));
}

// Two vectors, one after the other.
template <class T>
KERNPROOF_INLINE void store_two(T* to, F32 first, F32 second, Flow flow = {}) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    flow.put(to, in_order(I8(narrow(bfloat16_bits(first), bfloat16_bits(second)))));
  } else if constexpr (std::is_same_v<T, float>) {
    flow.put(to, first), flow.put(to + kLanes, second);
  } else {
    Vector<uint16_t, kLanes> low, high;
    store(reinterpret_cast<Half*>(&low), first), store(reinterpret_cast<Half*>(&high), second);
    [&]<int... L>(std::integer_sequence<int, L...>) KERNPROOF_INLINE_LAMBDA {
      flow.put(to, __builtin_shufflevector(low, high, L...));
    }(std::make_integer_sequence<int, 2 * kLanes>());
  }
}

// Lanes from half `Half` of a and of b, in turns.
template <int Half>
KERNPROOF_INLINE F32 in_turns(F32 a, F32 b) {
  return shuffle<[](int lane) { return (Half * kLanes + lane) / 2 + lane % 2 * kLanes; }>(a, b);
}

template <class T>
KERNPROOF_INLINE void store_pairs(T* to, Pairs pairs, Flow flow = {}) {
  store_two(to, in_turns<0>(pairs.first, pairs.second), in_turns<1>(pairs.first, pairs.second), flow);
}

// The first and the second half of a vector of float16.
KERNPROOF_INLINE void widen_halves(U16 halves, F32& first, F32& second) {
  [&]<int... L>(std::integer_sequence<int, L...>) KERNPROOF_INLINE_LAMBDA {
    const auto low = __builtin_shufflevector(halves, halves, L...);
    const auto high = __builtin_shufflevector(halves, halves, (kLanes + L)...);
    first = load(reinterpret_cast<const Half*>(&low)), second = load(reinterpret_cast<const Half*>(&high));
  }(std::make_integer_sequence<int, kLanes>());
}

// The first or second half of some bfloat16, in the order that `narrow` undoes.
template <int Half>
KERNPROOF_INLINE F32 widen_half(I16 bits) {
  return F32(interleave<Half>(I16{}, bits));
}

}  // namespace kernproof
