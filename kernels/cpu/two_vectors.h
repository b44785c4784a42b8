// Rows of floats, two vectors at a time, in whichever order a type is cheapest to widen and narrow in.
#pragma once

#include "pairs.h"

namespace kernproof {

constexpr int64_t kTwo = 2 * kLanes;
using Whole = std::integral_constant<int64_t, kTwo>;

// Calls body(start, count) along a run. The count is `Whole` but for the tail.
template <class Body>
KERNPROOF_INLINE void in_twos(int64_t length, Body&& body) {
  int64_t i = 0;
  for (; i + 2 * kTwo <= length; i += 2 * kTwo) body(i, Whole()), body(i + kTwo, Whole());
  if (i + kTwo <= length) body(i, Whole()), i += kTwo;
  if (i < length) [[unlikely]]
    body(i, length - i);
}

constexpr int64_t whole_twos(int64_t length) { return ceil_div(length, kTwo) * kTwo; }

// With `Paired`, even elements go to the first vector and odd ones to the second. Those past a tail are zero.
template <bool Paired, class T>
KERNPROOF_INLINE Pairs read_two(const T* from, Whole = {}) {
  return Paired ? load_pairs(from) : Pairs{load(from), load(from + kLanes)};
}
template <bool Paired, class T>
KERNPROOF_INLINE Pairs read_two(const T* from, int64_t count) {
  T padded[kTwo] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return read_two<Paired>(padded);
}

template <class T>
constexpr bool kPrefersPairs = std::is_same_v<T, BFloat16>;

// For values that have been rounded in float32 already, so that a tie of bfloat16 is as near to either side, and may
// take the cheaper way from zero. A NaN must be one that store_pairs takes.
template <bool Paired, class T>
KERNPROOF_INLINE void write_two(T* to, Pairs values, Whole, Flow flow = {}) {
  if constexpr (Paired && std::is_same_v<T, BFloat16>) {
    const U16 even = U16((U32(values.first) + 0x8000) >> 16), odd = U16(U32(values.second) + 0x8000);
    flow.put(to, shuffle<[](int i) { return i + i % 2 * kTwo; }>(even, odd));
  } else if constexpr (Paired) {
    store_pairs(to, values, flow);
  } else {
    store_two(to, values.first, values.second, flow);
  }
}
template <bool Paired, class T>
KERNPROOF_INLINE void write_two(T* to, Pairs values, int64_t count, Flow = {}) {
  T padded[kTwo];
  write_two<Paired>(padded, values, Whole());
  std::memcpy(to, padded, count * sizeof(T));
}

// A float32 NaN may have any low bits.
KERNPROOF_INLINE F32 with_plain_nan(F32 value) { return value == value ? value : F32(splat(0x7FC00000)); }

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(std::make_unique_for_overwrite<char[]>(bytes(count))) {}

  float* get() const { return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_.get()) + 63) & ~63ull); }

 private:
  static size_t bytes(int64_t count) {
    if (count > int64_t(1) << 56) throw std::bad_alloc();
    return whole_twos(count) * sizeof(float) + 64;
  }

  std::unique_ptr<char[]> memory_;
};

}  // namespace kernproof
