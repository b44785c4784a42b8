// The AVX-512 intrinsics: the compiler's, or SIMDe's in the build that checks this code on other processors.
#pragma once

#if defined(KERNPROOF_EMULATED)

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <iterator>

#include "types.h"

namespace kernproof::shim {

// An intrinsic that treats each lane by itself: `lane` takes one From of each argument, and gives one To.
template <class Result, class To, class From, class Lane, class... Arguments>
Result lanewise(Lane lane, Arguments... arguments) {
  To lanes[sizeof(Result) / sizeof(To)];
  for (size_t i = 0; i < std::size(lanes); ++i)
    lanes[i] = lane(read_unaligned<From>(reinterpret_cast<const char*>(&arguments) + i * sizeof(From))...);
  return read_unaligned<Result>(lanes);
}

}  // namespace kernproof::shim

// What SIMDe 0.8.2 lacks. `make emulate` fails to compile where another one needs a line here.
#define KERNPROOF_SHIM(Result, To, From, ...) ::kernproof::shim::lanewise<Result, To, From>(__VA_ARGS__)
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(a) KERNPROOF_SHIM(__m512i, int32_t, int8_t, [](int8_t x) { return x; }, a)
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(a) KERNPROOF_SHIM(__m512i, int32_t, uint8_t, [](uint8_t x) { return x; }, a)
#undef _mm512_cvtepu8_epi16
#define _mm512_cvtepu8_epi16(a) KERNPROOF_SHIM(__m512i, uint16_t, uint8_t, [](uint8_t x) { return x; }, a)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode) KERNPROOF_SHIM(__m256i, uint16_t, float, [](float x) { return _cvtss_sh(x, mode); }, a)

#else

// gcc 12 warns about the deliberately undefined vectors inside its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#endif
