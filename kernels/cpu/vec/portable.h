// Primitives that an instruction set's header may leave out. These are templates, so a plain function there wins.
#pragma once

#include "vec/lanes.h"

namespace kernproof {

// Each byte in a 16-bit lane.
template <class = void>
KERNPROOF_INLINE U16 widen_bytes(Vector<uint8_t, 2 * kLanes> bytes) {
  return __builtin_convertvector(bytes, U16);
}
template <class = void>
KERNPROOF_INLINE I16 widen_signed_bytes(Vector<int8_t, 2 * kLanes> bytes) {
  return __builtin_convertvector(bytes, I16);
}

// Adds to each lane the two products of its 16-bit halves.
template <class = void>
KERNPROOF_INLINE I32 dot_words(I32 sums, I16 a, I16 b) {
  return sums + (I32(a) >> 16) * (I32(b) >> 16) + (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16);
}

template <class = void>
KERNPROOF_INLINE I32 multiply_words(I16 a, I16 b) {
  return dot_words(I32{}, a, b);
}

// In each 16-bit lane the two products of its bytes, whose sum must fit.
template <class = void>
KERNPROOF_INLINE I16 multiply_bytes(U8 a, I8 b) {
  return I16(U16(a) & 0xFF) * (I16(U16(b) << 8) >> 8) + I16(U16(a) >> 8) * (I16(b) >> 8);
}

// A set that defines KERNPROOF_LOOK_UP also has look_up(table, places), whose lane i is table[places[i] % kLanes].

// A set that defines KERNPROOF_TRUNCATE also has truncate_to_halves(a, b): two vectors as float16, rounded to zero.

// A set that defines KERNPROOF_BYTE_DOT also has dot_bytes(sums, a, raised), to be used if has_byte_dot() says so.
// It adds to each lane the four products of its bytes. Those of `raised` are kByteDotOffset too large, since some sets
// want one side unsigned.

// A set that defines KERNPROOF_BFLOAT16_DOT also has these, to be used if has_bfloat16_dot() says so:
//   dot_bfloat16(sums, a, b)            adds to each lane the two products of its halves
//   look_up_bytes(low, high, places)    in a table of two vectors, by as many low bits of a place as fit it
//   round_flushing(first, second)       two vectors as bfloat16, and subnormals as zero

template <class = void>
KERNPROOF_INLINE bool any_above(I16 values, I16 limits) {
  return lane_bits(I32(values > limits) != 0);
}

// Writes a vector to an aligned place without reading its cache line first. `end_streaming` must follow, as in
// parallel_for.
template <class = void>
KERNPROOF_INLINE void stream(void* to, I8 bytes) {
  write_unaligned(to, bytes);
}
template <class = void>
KERNPROOF_INLINE void end_streaming() {}

// Writes the lanes of x that are chosen to `to`, in order, and returns how many. It may write a whole vector.
template <class = void>
KERNPROOF_INLINE int compress(float* to, F32 x, I32 chosen) {
  int count = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    to[count] = x[lane];
    count -= chosen[lane];
  }
  return count;
}

// Hides where a value came from, on sets where gcc would otherwise load it again or fold it into slower code.
template <class V>
KERNPROOF_INLINE void keep_in_register(V&) {}

// Keeps a running sum in its register. Integer addition may be reordered, and gcc then spills a tile.
template <class V>
KERNPROOF_INLINE void pin(V&) {}

}  // namespace kernproof
