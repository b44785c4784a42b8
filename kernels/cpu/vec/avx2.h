// The primitives of vec/generic.h and vec/portable.h, in AVX2.
#pragma once

#include <immintrin.h>

#include <array>

#define KERNPROOF_LANES 8
#define KERNPROOF_REGISTERS 16
#include "vec/lanes.h"

namespace kernproof {

KERNPROOF_INLINE I32 load(const int8_t* from) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
KERNPROOF_INLINE I32 load(const uint8_t* from) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
KERNPROOF_INLINE F32 load(const BFloat16* from) {
  // The broadcast is part of the load, so this is one operation where widening and shifting are two.
  constexpr I8 spread = {-1, -1, 0, 1, -1, -1, 2,  3,  -1, -1, 4,  5,  -1, -1, 6,  7,
                         -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15};
  return F32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_unaligned<__m128i>(from)), __m256i(spread)));
}
KERNPROOF_INLINE F32 load(const Half* from) { return _mm256_cvtph_ps(read_unaligned<__m128i>(from)); }

KERNPROOF_INLINE __m128i pack_words(I32 value) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
}
KERNPROOF_INLINE void store(int8_t* to, I32 value) {
  _mm_storeu_si64(to, _mm_packs_epi16(pack_words(value), __m128i{}));
}
KERNPROOF_INLINE void store(BFloat16* to, F32 value) { write_unaligned(to, pack_words(bfloat16_bits(value))); }
KERNPROOF_INLINE void store(Half* to, F32 value) {
  write_unaligned(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#define KERNPROOF_TRUNCATE
KERNPROOF_INLINE I16 truncate_to_halves(F32 a, F32 b) {
  return I16(_mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_ZERO), _mm256_cvtps_ph(a, _MM_FROUND_TO_ZERO)));
}

KERNPROOF_INLINE I16 narrow(I32 a, I32 b) { return I16(_mm256_packs_epi32(__m256i(a), __m256i(b))); }
KERNPROOF_INLINE I8 narrow(I16 a, I16 b) { return I8(_mm256_packs_epi16(__m256i(a), __m256i(b))); }

KERNPROOF_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
KERNPROOF_INLINE I32 round_to_int(F32 value) { return I32(_mm256_cvtps_epi32(value)); }
KERNPROOF_INLINE uint32_t lane_bits(I32 mask) { return _mm256_movemask_ps(F32(mask)); }

#define KERNPROOF_LOOK_UP
KERNPROOF_INLINE F32 look_up(F32 table, I32 places) { return _mm256_permutevar8x32_ps(table, __m256i(places)); }

// gcc 12 would convert the halves one by one.
KERNPROOF_INLINE U16 widen_bytes(Vector<uint8_t, 16> bytes) { return U16(_mm256_cvtepu8_epi16(__m128i(bytes))); }
KERNPROOF_INLINE I16 widen_signed_bytes(Vector<int8_t, 16> bytes) { return I16(_mm256_cvtepi8_epi16(__m128i(bytes))); }

KERNPROOF_INLINE I32 dot_words(I32 sums, I16 a, I16 b) { return sums + I32(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
KERNPROOF_INLINE I16 multiply_bytes(U8 a, I8 b) { return I16(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }

#define KERNPROOF_BYTE_DOT
constexpr int kByteDotOffset = 128;
inline bool has_byte_dot() { return uses(Path::kAvxVnni); }
KERNPROOF_INLINE I32 dot_bytes(I32 sums, I8 a, I8 raised) {
#if defined(KERNPROOF_EMULATED)
  const I32 even = dot_words(sums, I16(U16(a) << 8) >> 8, I16(U16(raised) & 0xFF));
  return dot_words(even, I16(a) >> 8, I16(U16(raised) >> 8));
#else
  // Assembly, since the intrinsic would need the extension for the whole library.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(raised), "xm"(a));
  return sums;
#endif
}

KERNPROOF_INLINE bool any_above(I16 values, I16 limits) { return _mm256_movemask_epi8(__m256i(values > limits)); }

KERNPROOF_INLINE void stream(void* to, I8 bytes) { _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(bytes)); }
KERNPROOF_INLINE void end_streaming() { _mm_sfence(); }

KERNPROOF_INLINE int compress(float* to, F32 x, I32 chosen) {
  static constexpr auto kLanesOfBits = [] {
    std::array<std::array<uint8_t, 8>, 256> table{};
    for (int bits = 0; bits < 256; ++bits)
      for (int lane = 0, count = 0; lane < 8; ++lane)
        if (bits >> lane & 1) table[bits][count++] = lane;
    return table;
  }();
  const uint32_t bits = lane_bits(chosen);
  write_unaligned(to, _mm256_permutevar8x32_ps(x, __m256i(load(kLanesOfBits[bits].data()))));
  return std::popcount(bits);
}

KERNPROOF_INLINE void keep_in_register(F32& value) { asm("" : "+x"(value)); }
KERNPROOF_INLINE void pin(F32& sums) { asm volatile("" : "+x"(sums)); }
KERNPROOF_INLINE void pin(I32& sums) { asm volatile("" : "+x"(sums)); }

}  // namespace kernproof
