// The two passes of symmetric quantization over a contiguous run of elements.
#pragma once

#include <cmath>
#include <limits>

#include "formats.h"
#include "pairs.h"

namespace kernproof {

// The float32 bits of the largest in a vector full of magnitudes of type T.
template <class T>
KERNPROOF_INLINE int32_t largest_bits(I32 magnitudes) {
  if constexpr (sizeof(T) == 2) {
    const uint16_t bits = reduce_max(max(magnitudes >> 16, magnitudes & 0xFFFF));
    return std::is_same_v<T, BFloat16> ? bits << 16 : std::bit_cast<int32_t>(to_float(T{bits}));
  } else {
    return reduce_max(magnitudes);
  }
}

// The bits of the largest magnitude, as a float32. As integers, magnitudes order with NaN on top, so it shows.
template <class T>
KERNPROOF_INLINE int32_t amax_bits(const T* run, int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 2, I16, I32>;
  constexpr int64_t kStep = sizeof(Bits) / sizeof(T);
  constexpr auto kMagnitude = std::numeric_limits<std::remove_cvref_t<decltype(Bits{}[0])>>::max();
  auto magnitudes = [&](const T* from) KERNPROOF_INLINE_LAMBDA { return read_unaligned<Bits>(from) & kMagnitude; };

  Bits top = {};
  if (count >= kStep) {
    // The last vector overlaps the one before it, which a maximum does not mind.
    top = magnitudes(run + count - kStep);
    int64_t i = 0;
    for (; i + 4 * kStep <= count; i += 4 * kStep) {
      const T* from = run + i;
      top = max(top, max(max(magnitudes(from), magnitudes(from + kStep)),
                         max(magnitudes(from + 2 * kStep), magnitudes(from + 3 * kStep))));
    }
    for (; i + kStep < count; i += kStep) top = max(top, magnitudes(run + i));
  } else {
    T padded[kStep] = {};
    std::memcpy(padded, run, count * sizeof(T));
    top = magnitudes(padded);
  }
  return largest_bits<T>(I32(top));
}

KERNPROOF_INLINE float dynamic_scale(int32_t amax_bits, float largest_code, bool power_of_two) {
  const float scale = max(std::numeric_limits<float>::min(), std::bit_cast<float>(amax_bits) / largest_code);
  if (!power_of_two || !std::isfinite(scale)) return scale;
  return std::bit_cast<float>((std::bit_cast<int32_t>(scale) + 0x7FFFFF) & 0x7F800000);
}

template <class Format>
KERNPROOF_INLINE float dynamic_scale(int32_t amax_bits, bool power_of_two = false) {
  return dynamic_scale(amax_bits, Format::kMax, power_of_two);
}

// codes[i] = encode(run[i]). The run was just read for its amax, so meanwhile this fetches the bytes `ahead` of it.
template <class T, class Encode>
KERNPROOF_INLINE void encode_run(const T* run, int8_t* codes, int64_t count, int64_t ahead, Encode encode) {
  constexpr int64_t kStep = 4 * kLanes;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    const T* from = run + i;
    prefetch_ahead(from, ahead, kStep * sizeof(T));
    write_unaligned(codes + i, pack_bytes(encode(load(from)), encode(load(from + kLanes)),
                                          encode(load(from + 2 * kLanes)), encode(load(from + 3 * kLanes))));
  }
  for (; i + kLanes <= count; i += kLanes) store(codes + i, encode(load(run + i)));
  if (i < count) store(codes + i, encode(load(run + i, count - i)), count - i);
}

// Under any scale. An infinite input gets the NaN code, where the format has one.
template <class Format, class T>
void quantize_saturating(const T* run, int8_t* codes, int64_t count, float scale, int64_t ahead = 0) {
  const F32 inverse = splat(1.0f / scale);
  encode_run(run, codes, count, ahead, [&](F32 x) KERNPROOF_INLINE_LAMBDA {
    return Format::encode(std::is_same_v<Format, Int8> ? x * inverse : multiply_add(x, inverse, x * 0.0f));
  });
}

// Under a scale that came from the run's own amax, so that nothing finite needs clamping.
template <class Format, class T>
KERNPROOF_INLINE void quantize_in_range(const T* run, int8_t* codes, int64_t count, float scale, int64_t ahead = 0) {
  if (!std::isfinite(scale)) [[unlikely]]
    return quantize_saturating<Format>(run, codes, count, scale);
  const F32 inverse = splat(1.0f / scale);
  encode_run(run, codes, count, ahead,
             [&](F32 x) KERNPROOF_INLINE_LAMBDA { return Format::encode_in_range(x * inverse); });
}

}  // namespace kernproof
