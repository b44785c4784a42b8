// e^x in every lane.
//
// The error is at most 2^-22 of the true value (4 float32 unit roundoffs), plus 2^-126 for results that underflow.
// exp(0) is exactly 1, -inf gives exactly 0 and NaN gives NaN. conformance/logits/test_vector_exp.py holds it to that.
#pragma once

#include "vec/vec.h"

namespace kernproof {

// e^x * 2^(bias - 127), for as long as the power of two nearest to that is at most 2^127.
KERNPROOF_INLINE F32 biased_exp(F32 x, F32 bias) {
  // x = n * ln 2 + r. Adding `shift` rounds n to an integer and leaves n + bias, an exponent field, in the low bits.
  const F32 shift = 0x1.8p23f + bias;
  const F32 shifted = multiply_add(x, splat(0x1.715476p0f), shift);
  const F32 n = shifted - shift;
  const F32 r = multiply_add(n, splat(-0x1.7f7d1cp-20f), multiply_add(n, splat(-0x1.62e4p-1f), x));

  // The polynomial of least relative error on |r| <= ln(2) / 2, among those that are 1 at 0.
  F32 series = multiply_add(r, splat(0x1.0fa822p-7f), splat(0x1.573a6cp-5f));
  series = multiply_add(r, series, splat(0x1.555a6cp-3f));
  series = multiply_add(r, series, splat(0x1.fffdc6p-2f));
  series = multiply_add(r, series, splat(0x1.fffff6p-1f));
  return multiply_add(r, series, splat(1.0f)) * F32(U32(shifted) << 23);
}

// For x <= 88, which covers softmax. Above that the result means nothing. At the clamp the exponent field is 0.
KERNPROOF_INLINE F32 exp_without_overflow(F32 x) { return biased_exp(max(splat(-88.0f), x), splat(127.0f)); }

// For any x. Results beyond float32 are +inf.
KERNPROOF_INLINE F32 exp(F32 x) {
  const F32 halvings = x > 0.0f ? splat(1.0f) : F32{};
  return biased_exp(min(splat(89.0f), max(splat(-88.0f), x)), 127.0f - halvings) * (1.0f + halvings);
}

}  // namespace kernproof
