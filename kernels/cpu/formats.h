// Narrow number formats, a vector at a time. A code sits sign-extended in a 32-bit lane, ready for `pack_bytes`.
#pragma once

#include <stdexcept>

#include "pairs.h"

namespace kernproof {

struct Int8 {
  static constexpr float kMax = 127;

  // For finite values that round into the range.
  static KERNPROOF_INLINE I32 encode_in_range(F32 value) { return round_to_int(value); }

  // Both are for finite products below 2^22, and saturate.
  static KERNPROOF_INLINE I16 round_bfloat16(I16 bits, F32 factor) {
    return narrow(round_to_int(widen_half<0>(bits) * factor), round_to_int(widen_half<1>(bits) * factor));
  }
  template <bool>
  static KERNPROOF_INLINE I8 encode_bfloat16(I16 a, I16 b, F32 factor) {
    return in_order(narrow(round_bfloat16(a, factor), round_bfloat16(b, factor)));
  }

  static KERNPROOF_INLINE F32 decode(I32 code) { return to_floats(code); }

  // Saturates. NaN becomes 0.
  static KERNPROOF_INLINE I32 encode(F32 value) {
    return round_to_int(min(max(value, splat(-128.0f)), splat(kMax))) & (value == value);
  }
};

// `NanCode` is sign-extended, or 0 where the format has no NaN.
template <int ExponentBits, int MantissaBits, int Bias, int Max, int NanCode>
struct MiniFloat {
  static constexpr float kMax = Max;
  static constexpr int kNanCode = NanCode, kMantissaBits = MantissaBits, kBias = Bias;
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

  // The codes of two vectors of finite bfloat16 times a positive, finite factor. It rounds as above, but leaves the
  // sign and the fields to narrower lanes.
  template <bool Saturates>
  static KERNPROOF_INLINE I8 encode_bfloat16(I16 a, I16 b, F32 factor) {
    auto rounded = [&](F32 magnitude) KERNPROOF_INLINE_LAMBDA {
      const F32 value = magnitude * factor, power = F32(max(I32(value) & 0x7F800000, splat(kSmallestNormal)));
      // The sum's upper half is its exponent field, and its lower half counts steps.
      const F32 sum = multiply_add(power, splat(float(1 << kDroppedBits)), value);
      return multiply_words(I16(sum), I16(splat(1 << 16 | 1 << (7 - MantissaBits))));
    };
    auto words = [&](I16 bits) KERNPROOF_INLINE_LAMBDA {
      const I16 sums = narrow(rounded(widen_half<0>(bits & 0x7FFF)), rounded(widen_half<1>(bits & 0x7FFF)));
      return I16(sums - int16_t((kSmallestNormal >> 16) + (kDroppedBits << 7))) >> (7 - MantissaBits);
    };
    I8 magnitudes = narrow(words(a), words(b));
    constexpr int kLargest = (std::bit_cast<int32_t>(kMax) - kSmallestNormal + (1 << 23)) >> kDroppedBits;
    if constexpr (Saturates) magnitudes = I8(min(U8(magnitudes), U8{} + uint8_t(kLargest)));
    const I8 codes = magnitudes | (narrow(a, b) & -0x80);
    return in_order(NanCode == -0x80 ? codes & (magnitudes != 0) : codes);
  }

  // Saturates, infinity included. NaN becomes the NaN code.
  static KERNPROOF_INLINE I32 encode(F32 value) {
    return value == value ? encode_in_range(min(max(value, splat(-kMax)), splat(kMax))) : splat(NanCode);
  }

  // For codes of finite values. It ignores the bits above a code, so bytes may be signed and nibbles unmasked.
  static KERNPROOF_INLINE F32 decode_finite(I32 code) {
    // Read as a normal number, a subnormal code comes out too large, and no other does. No float32 subnormal
    // arises on the way, which some processors are slow at.
    const F32 normal = F32(((code & kMagnitudeMask) << kDroppedBits) + (kSmallestNormal - (1 << 23)));
    const F32 magnitude = min(normal, multiply_add(normal, splat(2.0f), -F32(splat(kSmallestNormal))));
    return F32(U32(magnitude) | (U32(code) << (31 - kMagnitudeBits) & 0x80000000));
  }

  // For every code.
  static KERNPROOF_INLINE F32 decode(I32 code) {
    const I32 value = I32(decode_finite(code)), magnitude = code & kMagnitudeMask;
    if constexpr (NanCode == 0) return F32(value);
    if constexpr (NanCode < 0) return F32(value | ((code & 0xFF) == 0x80));
    if constexpr (ExponentBits == 5) return F32(value | ((magnitude >= 0x7C) & 0x7F800000));
    return F32(value | (magnitude == NanCode));
  }
};

using E4M3 = MiniFloat<4, 3, 7, 448, 0x7F>;
using E4M3Fnuz = MiniFloat<4, 3, 8, 240, -0x80>;
using E5M2 = MiniFloat<5, 2, 15, 57344, 0x7F>;
using E2M1 = MiniFloat<2, 1, 1, 6, 0>;

// Widening a float16 is one instruction, so fp8 is quickest read by way of it. e5m2 is a float16's high byte, and e4m3
// moved into one reads this many times too small.
constexpr float kE4M3OverHalf = 256;

// Of sign-extended codes.
template <class Codes>
KERNPROOF_INLINE Codes fp8_as_half(Codes codes, bool is_e5m2) {
  // The sign lands in bit 14 too. This clears it, or sets it where an all-ones magnitude, the NaN, carries into it.
  return is_e5m2 ? codes << 8 : codes << 7 ^ (((codes << 7) + 0x80) & 0x4000);
}

KERNPROOF_INLINE U16 load_fp8_as_half(const int8_t* codes, bool is_e5m2) {
  return fp8_as_half(U16(widen_signed_bytes(read_unaligned<Vector<int8_t, 2 * kLanes>>(codes))), is_e5m2);
}

// Codes from 0 to 255.
KERNPROOF_INLINE F32 decode_e8m0(I32 code) { return F32(max(code << 23, splat(1 << 22)) | (code == 0xFF)); }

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
