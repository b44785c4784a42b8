// The codes of NVFP4 and MX, once their scales are known.
#pragma once

#include "blocks.h"

namespace kernproof {

// The e2m1 code of a magnitude times `boost`, in the low three bits. Codes rise by 2, 1, 1/2 and 0 per unit of value,
// so a code is the least of four lines; adding 2^23 rounds each to nearest even.
KERNPROOF_INLINE U32 e2m1_magnitude(F32 magnitude, float boost) {
  auto line = [&](float slope, float start) KERNPROOF_INLINE_LAMBDA {
    return I32(multiply_add(magnitude, splat(slope * boost), splat(0x1p23f + start)));
  };
  return U32(min(min(line(2, 0), line(1, 2)), min(line(0.5f, 4), I32(splat(0x1p23f + 7)))));
}

// kLanes bytes of codes, from the elements that start at `start`.
template <class Format, int Block, class T>
KERNPROOF_INLINE I32 encode_bytes(const T* from, int start, const float* inverses, float boost) {
  if constexpr (std::is_same_v<Format, E2M1> && std::is_same_v<T, BFloat16>) {
    // Both signs, and then both nibbles, take one step in the 16-bit lanes that the elements came in.
    const F32 inverse = for_pairs<Block>(inverses, start);
    const U32 words = read_unaligned<U32>(from + start), magnitudes = words & 0x7FFF7FFF;
    const U16 low = U16(e2m1_magnitude(F32(magnitudes << 16) * inverse, boost));
    const U16 high = U16(e2m1_magnitude(F32(words & 0x7FFF0000) * inverse, boost) << 16);
    const U16 nibbles = shuffle<[](int i) { return i + i % 2 * 2 * kLanes; }>(low, high);
    return multiply_words(I16(nibbles) | (I16(words) >> 12 & I16(splat(int32_t(0xFFF80008)))), I16(splat(0x00100001)));
  } else if constexpr (std::is_same_v<Format, E2M1>) {
    const F32 inverse = for_pairs<Block>(inverses, start);
    const auto [low, high] = load_pairs(from + start);
    const U32 both = e2m1_magnitude(abs(low) * inverse, boost) | e2m1_magnitude(abs(high) * inverse, boost) << 4;
    return I32(both & 0x77) | (I32(low) >> 28 & 8) | (I32(high) >> 24 & ~0x7F);
  } else {
    const F32 scaled = load(from + start) * inverses[start / Block];
    return Format::encode_in_range(min(max(scaled, splat(-Format::kMax)), splat(Format::kMax)));
  }
}

template <class Format, int Block, class T>
void encode_row(const T* run, int8_t* codes, int64_t width, const float* inverses, float boost, Flow flow) {
  constexpr int kPerByte = std::is_same_v<Format, E2M1> ? 2 : 1, kQuarter = kLanes * kPerByte, kStep = 4 * kQuarter;
  T copy[kStep];
  for (int64_t i = 0; i < width; i += kStep) {
    flow.fetch(run + i, sizeof copy);
    const T* from = padded_if_short(run + i, width - i, copy);
    auto quarter = [&](int which) KERNPROOF_INLINE_LAMBDA {
      return encode_bytes<Format, Block>(from, which * kQuarter, inverses + size_t(i) / Block, boost);
    };
    const I8 bytes = pack_bytes(quarter(0), quarter(1), quarter(2), quarter(3));
    if (i + kStep <= width) [[likely]] {
      flow.put(codes + size_t(i) / kPerByte, bytes);
    } else {
      const I8 last = bytes;
      std::memcpy(codes + i / kPerByte, &last, (width - i) / kPerByte);
    }
  }
}

}  // namespace kernproof
