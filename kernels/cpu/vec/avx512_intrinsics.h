// The AVX-512 intrinsics: the compiler's, or SIMDe's in the build that checks this code on other processors.
#pragma once

#if defined(KERNPROOF_EMULATED)

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What SIMDe 0.8.2 lacks.
#define KERNPROOF_WIDEN(From, value) \
  __m512i(__builtin_convertvector(::kernproof::Vector<From, 16>(value), ::kernproof::I32))
#define _mm512_cvtepi8_epi32(value) KERNPROOF_WIDEN(int8_t, value)
#define _mm512_cvtepu8_epi32(value) KERNPROOF_WIDEN(uint8_t, value)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(value, rounding)                                                                            \
  _mm256_set_m128i(                                                                                                 \
      _mm256_cvtps_ph(::kernproof::read_unaligned<__m256>(reinterpret_cast<const float*>(&(value)) + 8), rounding), \
      _mm256_cvtps_ph(::kernproof::read_unaligned<__m256>(&(value)), rounding))

#else

// gcc 12 warns about the deliberately undefined vectors inside its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#endif
