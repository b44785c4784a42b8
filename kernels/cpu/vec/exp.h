// e^x in every lane.
//
// The error is at most 2^-22 of the true value (4 float32 unit roundoffs), plus 2^-126 for results that underflow.
// exp(0) is exactly 1, -inf gives exactly 0 and NaN gives NaN. conformance/logits/test_vector_exp.py holds it to that.
#pragma once

#include <initializer_list>

#include "vec/vec.h"

namespace kernproof {

// x = e^x * 2^(bias - 127), for as long as the power of two nearest to that is at most 2^127.
// Each step is taken for all vectors before the next: one vector alone would wait on its own chain of operations.
template <int N>
KERNPROOF_INLINE void biased_exp(F32 (&x)[N], F32 bias) {
  // x = n * ln 2 + r. Adding `shift` rounds n to an integer and leaves n + bias, an exponent field, in the low bits.
  const F32 shift = 0x1.8p23f + bias;
  F32 shifted[N], series[N];
  for (int i = 0; i < N; ++i) shifted[i] = multiply_add(x[i], splat(0x1.715476p0f), shift);
  for (int i = 0; i < N; ++i) x[i] = multiply_add(shifted[i] - shift, splat(-0x1.62e4p-1f), x[i]);
  for (int i = 0; i < N; ++i) x[i] = multiply_add(shifted[i] - shift, splat(-0x1.7f7d1cp-20f), x[i]);

  // The polynomial of least relative error on |r| <= ln(2) / 2, among those that are 1 at 0.
  for (int i = 0; i < N; ++i) series[i] = splat(0x1.0fa822p-7f);
  for (const float coefficient : {0x1.573a6cp-5f, 0x1.555a6cp-3f, 0x1.fffdc6p-2f, 0x1.fffff6p-1f, 1.0f})
    for (int i = 0; i < N; ++i) series[i] = multiply_add(x[i], series[i], splat(coefficient));
  for (int i = 0; i < N; ++i) x[i] = series[i] * F32(U32(shifted[i]) << 23);
}

// For x <= 88, which covers softmax. Above that the result means nothing. Four vectors at a time are fastest.
template <int N>
KERNPROOF_INLINE void exp_without_overflow(F32 (&x)[N]) {
  F32 lowest = splat(-88.0f);  // where the exponent field is 0
  keep_in_register(lowest);    // gcc turns a maximum with a constant into a comparison and a blend
  for (F32& each : x) each = max(lowest, each);
  biased_exp(x, splat(127.0f));
}

KERNPROOF_INLINE F32 exp_without_overflow(F32 x) {
  F32 one[] = {x};
  exp_without_overflow(one);
  return one[0];
}

// For any x. Results beyond float32 are +inf.
KERNPROOF_INLINE F32 exp(F32 x) {
  const F32 halvings = x > 0.0f ? splat(1.0f) : F32{};
  F32 one[] = {min(splat(89.0f), max(splat(-88.0f), x))};
  biased_exp(one, 127.0f - halvings);
  return one[0] * (1.0f + halvings);
}

}  // namespace kernproof
