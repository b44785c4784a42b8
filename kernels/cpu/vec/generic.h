// The primitives in portable C++. Every instruction set's header has the same ones; this one says what they mean.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#define KERNPROOF_LANES 4
#define KERNPROOF_REGISTERS 16
#include "vec/lanes.h"

namespace kernproof {

// Widening loads of kLanes elements.
KERNPROOF_INLINE I32 load(const int8_t* from) {
  return __builtin_convertvector(read_unaligned<Vector<int8_t, kLanes>>(from), I32);
}
KERNPROOF_INLINE I32 load(const uint8_t* from) {
  return __builtin_convertvector(read_unaligned<Vector<uint8_t, kLanes>>(from), I32);
}
KERNPROOF_INLINE F32 load(const BFloat16* from) {
  return F32(__builtin_convertvector(read_unaligned<Vector<uint16_t, kLanes>>(from), U32) << 16);
}
KERNPROOF_INLINE F32 load(const Half* from) {
  const U32 bits = __builtin_convertvector(read_unaligned<Vector<uint16_t, kLanes>>(from), U32);
  const I32 magnitude = I32(bits & 0x7FFF);
  const I32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  return F32(U32(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Narrowing stores of kLanes elements. Floats round to nearest even; integers must be in range.
KERNPROOF_INLINE void store(int8_t* to, I32 value) {
  write_unaligned(to, __builtin_convertvector(value, Vector<int8_t, kLanes>));
}
KERNPROOF_INLINE void store(BFloat16* to, F32 value) {
  write_unaligned(to, __builtin_convertvector(bfloat16_bits(value), Vector<int16_t, kLanes>));
}
KERNPROOF_INLINE void store(Half* to, F32 value) {
  const I32 magnitude = I32(value) & 0x7FFFFFFF;
  const I32 subnormal = I32(F32(magnitude) + 0.5f) - 0x3F000000;
  const I32 normal = I32(U32(magnitude) - (112 << 23) + 0xFFF + ((U32(magnitude) >> 13) & 1)) >> 13;
  const I32 beyond = magnitude > 0x7F800000 ? splat(0x7E00) : splat(0x7C00);
  const I32 bits = magnitude >= (143 << 23) ? beyond : magnitude < (113 << 23) ? subnormal : normal;
  write_unaligned(to, __builtin_convertvector(bits | ((I32(value) >> 16) & 0x8000), Vector<uint16_t, kLanes>));
}

// Lanes of half the width, saturating. Each 128 bits of the result are made of those of a and then those of b.
#if defined(__SSE2__)
KERNPROOF_INLINE I16 narrow(I32 a, I32 b) { return I16(_mm_packs_epi32(__m128i(a), __m128i(b))); }
KERNPROOF_INLINE I8 narrow(I16 a, I16 b) { return I8(_mm_packs_epi16(__m128i(a), __m128i(b))); }
#else
KERNPROOF_INLINE I16 narrow(I32 a, I32 b) {
  auto clamped = [](I32 x) { return I16(x < -32768 ? -32768 : x > 32767 ? 32767 : x); };
  return __builtin_shufflevector(clamped(a), clamped(b), 0, 2, 4, 6, 8, 10, 12, 14);
}
KERNPROOF_INLINE I8 narrow(I16 a, I16 b) {
  auto clamped = [](I16 x) { return I8(x < -128 ? -128 : x > 127 ? 127 : x); };
  return __builtin_shufflevector(clamped(a), clamped(b), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}
#endif

// a * b + c. It rounds once where the instruction set can, and twice here.
KERNPROOF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

// To nearest even, for magnitudes below 2^22.
KERNPROOF_INLINE I32 round_to_int(F32 value) { return I32(U32(value + 0x1.8p23f) - 0x4B400000); }

// Bit i is set where lane i of a comparison is true.
KERNPROOF_INLINE uint32_t lane_bits(I32 mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

#if defined(__SSE2__)
KERNPROOF_INLINE I32 dot_words(I32 sums, I16 a, I16 b) { return sums + I32(_mm_madd_epi16(__m128i(a), __m128i(b))); }

KERNPROOF_INLINE void stream(void* to, I8 bytes) { _mm_stream_si128(static_cast<__m128i*>(to), __m128i(bytes)); }
KERNPROOF_INLINE void end_streaming() { _mm_sfence(); }
#endif

}  // namespace kernproof
