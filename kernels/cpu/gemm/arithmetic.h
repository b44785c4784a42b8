// How products are summed. A row of either operand is a run of 32-bit cells, each holding kPerCell neighbours along K,
// and `accumulate` adds to every lane the products of its two cells.
#pragma once

#include "vec/vec.h"

#if defined(__SSE2__) && !defined(KERNPROOF_AVX2) && !defined(KERNPROOF_AVX512)
#include <emmintrin.h>
#endif

namespace kernproof::gemm {

struct Floats {
  using Cell = float;
  using Sums = F32;
  static constexpr int kPerCell = 1;

  static KERNPROOF_INLINE F32 accumulate(F32 sums, F32 x, F32 weights) { return multiply_add(x, weights, sums); }
};

// Two int16 to a cell. AVX2's multiply-add of bytes saturates at 16 bits, so int8 is widened to these.
struct Words {
  using Cell = int32_t;
  using Sums = I32;
  static constexpr int kPerCell = 2;

  static KERNPROOF_INLINE I32 accumulate(I32 sums, I32 x, I32 weights) {
#if defined(KERNPROOF_AVX512)
    return I32(_mm512_dpwssd_epi32(__m512i(sums), __m512i(x), __m512i(weights)));
#elif defined(KERNPROOF_AVX2)
    return sums + I32(_mm256_madd_epi16(__m256i(x), __m256i(weights)));
#elif defined(__SSE2__)
    return sums + I32(_mm_madd_epi16(__m128i(x), __m128i(weights)));
#else
    return sums + (x >> 16) * (weights >> 16) + (I32(U32(x) << 16) >> 16) * (I32(U32(weights) << 16) >> 16);
#endif
  }

  // A vector of cells from 2 * kLanes codes.
  static KERNPROOF_INLINE I32 cells_of_weights(const int8_t* from) {
#if defined(KERNPROOF_AVX512)
    return I32(_mm512_cvtepi8_epi16(read_unaligned<__m256i>(from)));
#elif defined(KERNPROOF_AVX2)
    return I32(_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from)));
#else
    return I32(__builtin_convertvector(read_unaligned<Vector<int8_t, 2 * kLanes> >(from), I16));
#endif
  }
  static KERNPROOF_INLINE I32 cells_of_x(const int8_t* from, int16_t zero_point) {
    return I32(I16(cells_of_weights(from)) - zero_point);
  }
};

#if defined(KERNPROOF_AVX512)
#define KERNPROOF_BYTE_DOT
// Four bytes to a cell. VNNI wants one side unsigned, so the weights are raised by kWeightOffset.
struct Bytes {
  using Cell = int32_t;
  using Sums = I32;
  static constexpr int kPerCell = 4;
  static constexpr int kWeightOffset = 128;

  static KERNPROOF_INLINE I32 accumulate(I32 sums, I32 x, I32 weights) {
    return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
  }

  static KERNPROOF_INLINE I32 cells_of_weights(const int8_t* from) { return I32(read_unaligned<U8>(from) ^ 0x80); }
  static KERNPROOF_INLINE I32 cells_of_x(const int8_t* from) { return read_unaligned<I32>(from); }
};
#endif

}  // namespace kernproof::gemm
