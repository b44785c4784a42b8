// The primitives of vec/generic.h and vec/portable.h, in AVX-512.
#pragma once

#include "vec/avx512_intrinsics.h"

#define KERNPROOF_LANES 16
#define KERNPROOF_REGISTERS 32
#include "vec/lanes.h"

namespace kernproof {

KERNPROOF_INLINE I32 load(const int8_t* from) { return I32(_mm512_cvtepi8_epi32(read_unaligned<__m128i>(from))); }
KERNPROOF_INLINE I32 load(const uint8_t* from) { return I32(_mm512_cvtepu8_epi32(read_unaligned<__m128i>(from))); }
KERNPROOF_INLINE F32 load(const BFloat16* from) {
  return F32(U32(_mm512_cvtepu16_epi32(read_unaligned<__m256i>(from))) << 16);
}
KERNPROOF_INLINE F32 load(const Half* from) { return _mm512_cvtph_ps(read_unaligned<__m256i>(from)); }

KERNPROOF_INLINE void store(int8_t* to, I32 value) { write_unaligned(to, _mm512_cvtsepi32_epi8(__m512i(value))); }
KERNPROOF_INLINE void store(BFloat16* to, F32 value) {
  write_unaligned(to, _mm512_cvtsepi32_epi16(__m512i(bfloat16_bits(value))));
}
KERNPROOF_INLINE void store(Half* to, F32 value) {
  write_unaligned(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#define KERNPROOF_TRUNCATE
KERNPROOF_INLINE I16 truncate_to_halves(F32 a, F32 b) {
  const __m256i low = _mm512_cvtps_ph(a, _MM_FROUND_TO_ZERO), high = _mm512_cvtps_ph(b, _MM_FROUND_TO_ZERO);
  return I16(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

KERNPROOF_INLINE I16 narrow(I32 a, I32 b) { return I16(_mm512_packs_epi32(__m512i(a), __m512i(b))); }
KERNPROOF_INLINE I8 narrow(I16 a, I16 b) { return I8(_mm512_packs_epi16(__m512i(a), __m512i(b))); }

KERNPROOF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
KERNPROOF_INLINE I32 round_to_int(F32 value) { return I32(_mm512_cvtps_epi32(value)); }
KERNPROOF_INLINE uint32_t lane_bits(I32 mask) { return _mm512_movepi32_mask(__m512i(mask)); }

#define KERNPROOF_LOOK_UP
KERNPROOF_INLINE F32 look_up(F32 table, I32 places) { return _mm512_permutexvar_ps(__m512i(places), table); }

KERNPROOF_INLINE U16 widen_bytes(Vector<uint8_t, 32> bytes) { return U16(_mm512_cvtepu8_epi16(__m256i(bytes))); }
KERNPROOF_INLINE I16 widen_signed_bytes(Vector<int8_t, 32> bytes) { return I16(_mm512_cvtepi8_epi16(__m256i(bytes))); }

KERNPROOF_INLINE I32 multiply_words(I16 a, I16 b) { return I32(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
KERNPROOF_INLINE I32 dot_words(I32 sums, I16 a, I16 b) { return sums + multiply_words(a, b); }
KERNPROOF_INLINE I16 multiply_bytes(U8 a, I8 b) { return I16(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }

KERNPROOF_INLINE bool any_above(I16 values, I16 limits) {
  return _mm512_cmpgt_epi16_mask(__m512i(values), __m512i(limits));
}

#define KERNPROOF_BYTE_DOT
#define KERNPROOF_BFLOAT16_DOT
constexpr int kByteDotOffset = 128;
inline bool has_byte_dot() { return uses(Path::kVnni); }
inline bool has_bfloat16_dot() { return uses(Path::kBFloat16Dot); }
#if defined(KERNPROOF_EMULATED)
KERNPROOF_INLINE I32 dot_bytes(I32 sums, I8 a, I8 raised) {
  return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(raised), __m512i(a)));
}

KERNPROOF_INLINE F32 flushed(U32 bits) { return F32((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits); }
KERNPROOF_INLINE F32 dot_bfloat16(F32 sums, F32 a, F32 b) {
  sums = multiply_add(flushed(U32(a) & 0xFFFF0000), flushed(U32(b) & 0xFFFF0000), flushed(U32(sums)));
  return flushed(U32(multiply_add(flushed(U32(a) << 16), flushed(U32(b) << 16), flushed(U32(sums)))));
}
KERNPROOF_INLINE U8 look_up_bytes(U8 low, U8 high, U8 places) { return __builtin_shuffle(low, high, places); }
KERNPROOF_INLINE U16 round_flushing(F32 first, F32 second) {
  BFloat16 both[2 * kLanes];
  store(both, flushed(U32(first))), store(both + kLanes, flushed(U32(second)));
  return read_unaligned<U16>(both);
}
#else
// Assembly, since the intrinsics would need these extensions for the whole library.
KERNPROOF_INLINE I32 dot_bytes(I32 sums, I8 a, I8 raised) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(raised), "vm"(a));
  return sums;
}

KERNPROOF_INLINE F32 dot_bfloat16(F32 sums, F32 a, F32 b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "vm"(b));
  return sums;
}
KERNPROOF_INLINE U8 look_up_bytes(U8 low, U8 high, U8 places) {
  asm("vpermi2b %2, %1, %0" : "+v"(places) : "v"(low), "v"(high));
  return places;
}
KERNPROOF_INLINE U16 round_flushing(F32 first, F32 second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return U16(first);
}
#endif

KERNPROOF_INLINE int compress(float* to, F32 x, I32 chosen) {
  const uint32_t bits = lane_bits(chosen);
  write_unaligned(to, _mm512_maskz_compress_ps(bits, x));
  return std::popcount(bits);
}

#if !defined(KERNPROOF_EMULATED)
KERNPROOF_INLINE void stream(void* to, I8 bytes) { _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(bytes)); }
KERNPROOF_INLINE void end_streaming() { _mm_sfence(); }

KERNPROOF_INLINE void keep_in_register(F32& value) { asm("" : "+v"(value)); }
KERNPROOF_INLINE void keep_in_register(I32& value) { asm("" : "+v"(value)); }
KERNPROOF_INLINE void pin(I32& sums) { asm volatile("" : "+v"(sums)); }
#endif

}  // namespace kernproof
