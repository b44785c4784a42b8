// The register tile of a matrix product. Lanes run over rows of x, and weights are broadcast, so that a weight
// matrix [N, K] never needs transposing.
#pragma once

#include "gemm/arithmetic.h"

namespace kernproof::gemm {

// Calls body(0), ..., body(Count - 1) with constants, so that arrays indexed by them stay in registers.
template <int Count, class Body>
KERNPROOF_INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, Count>());
}

// Lane j of vector i trades places with lane i of vector j.
template <int Step = kLanes / 2, class V>
KERNPROOF_INLINE void transpose(V (&rows)[kLanes]) {
  unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA {
    if constexpr ((i & Step) == 0) {
      [&]<int... L>(std::integer_sequence<int, L...>) KERNPROOF_INLINE_LAMBDA {
        const V upper = rows[i], lower = rows[i + Step];
        rows[i] = __builtin_shufflevector(upper, lower, (L & Step ? kLanes + L - Step : L)...);
        rows[i + Step] = __builtin_shufflevector(upper, lower, (L & Step ? kLanes + L : L + Step)...);
      }(std::make_integer_sequence<int, kLanes>());
    }
  });
  if constexpr (Step > 1) transpose<Step / 2>(rows);
}

// Calls add(v, c, the sum of x[v * x_stride + k] times weights[c * WeightStride + k] over k < depth), for v < Vectors
// and c < Columns. A vector of x holds cell k of kLanes rows.
template <class Arithmetic, int Vectors, int Columns, int WeightStride, class Add>
__attribute__((noinline)) void multiply_tile(const typename Arithmetic::Sums* x, int64_t x_stride,
                                             const typename Arithmetic::Cell* weights, int64_t depth, Add add) {
  using Sums = Arithmetic::Sums;
  Sums tile[Vectors * Columns];
  unrolled<Vectors * Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA { tile[i] = Sums{}; });
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Sums rows[Vectors];
    unrolled<Vectors>([&](auto v) KERNPROOF_INLINE_LAMBDA { rows[v] = x[v * x_stride + k]; });
    unrolled<Vectors * Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
      tile[i] = Arithmetic::accumulate(tile[i], rows[i % Vectors], splat(weights[i / Vectors * WeightStride + k]));
      pin(tile[i]);
    });
  }
  unrolled<Vectors * Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA { add(i % Vectors, i / Vectors, tile[i]); });
}

}  // namespace kernproof::gemm
