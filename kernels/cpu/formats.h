// Narrow number formats, a vector at a time. A code sits sign-extended in a 32-bit lane, ready for `pack_bytes`.
#pragma once

#include <stdexcept>

#include "vec/vec.h"

namespace kernproof {

struct Int8 {
  static constexpr float kMax = 127;

  // For finite values that round into the range.
  static KERNPROOF_INLINE I32 encode_in_range(F32 value) { return round_to_int(value); }

  // Saturates. NaN becomes 0.
  static KERNPROOF_INLINE I32 encode(F32 value) {
    return round_to_int(min(max(value, splat(-128.0f)), splat(kMax))) & (value == value);
  }
};

// `NanCode` is sign-extended, or 0 where the format has no NaN.
template <int ExponentBits, int MantissaBits, int Bias, int Max, int NanCode>
struct MiniFloat {
  static constexpr float kMax = Max;
  static constexpr int kNanCode = NanCode;
  static constexpr int kMagnitudeBits = ExponentBits + MantissaBits;
  static constexpr int kMagnitudeMask = (1 << kMagnitudeBits) - 1;
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr int kSmallestNormal = (128 - Bias) << 23;

  // For finite values that round into the range.
  static KERNPROOF_INLINE I32 encode_in_range(F32 value) {
    // Adding a number whose last place is the format's spacing lets the adder round, subnormals included.
    // That number's low bits hold the code's exponent field, so the sum's low bits are the whole magnitude.
    const I32 exponent = max(I32(value) & 0x7F800000, splat(kSmallestNormal));
    const I32 rounder =
        exponent + (exponent >> kDroppedBits) + ((kDroppedBits << 23) - (kSmallestNormal >> kDroppedBits));
    const I32 magnitude = I32(abs(value) + F32(rounder)) & kMagnitudeMask;
    const I32 code = magnitude | ((I32(value) >> (31 - kMagnitudeBits)) & ~kMagnitudeMask);
    constexpr bool kNegativeZeroIsNan = NanCode == ~kMagnitudeMask;
    return kNegativeZeroIsNan ? code & (magnitude != 0) : code;
  }

  // Saturates, infinity included. NaN becomes the NaN code.
  static KERNPROOF_INLINE I32 encode(F32 value) {
    return value == value ? encode_in_range(min(max(value, splat(-kMax)), splat(kMax))) : splat(NanCode);
  }
};

using E4M3 = MiniFloat<4, 3, 7, 448, 0x7F>;
using E4M3Fnuz = MiniFloat<4, 3, 8, 240, -0x80>;
using E5M2 = MiniFloat<5, 2, 15, 57344, 0x7F>;

// Calls body.operator()<Format>() with the format of an fp8 dtype.
template <class Body>
void with_fp8_format(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kE4M3: return body.template operator()<E4M3>();
    case DType::kE4M3Fnuz: return body.template operator()<E4M3Fnuz>();
    case DType::kE5M2: return body.template operator()<E5M2>();
    default: throw std::invalid_argument("not an fp8 dtype");
  }
}

}  // namespace kernproof
