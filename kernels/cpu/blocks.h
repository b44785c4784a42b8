// The scales of NVFP4 and MX, for kLanes blocks at a time.
#pragma once

#include <string_view>
#include <vector>

#include "quantize.h"
#include "tensor.h"

namespace kernproof {

// For each block: the scale's code, its value, and what to multiply x by.
struct BlockScales {
  I32 codes;
  F32 values, inverses;
};

struct Nvfp4Scaler {
  static constexpr int kBlock = 16;
  float global_scale;
  // Under a tiny global scale the inverses would overflow, so they are that much too small, and x makes up for it.
  float boost = global_scale < 0x1p-100f ? 0x1p30f : 1.0f;

  KERNPROOF_INLINE BlockScales operator()(I32 amax) const {
    const float boosted = global_scale * boost;
    const F32 wanted = min(F32(amax) * (boost / E2M1::kMax) / boosted, splat(E4M3::kMax));
    const I32 is_finite = amax < 0x7F800000, codes = E4M3::encode_in_range(wanted);
    const F32 values = E4M3::decode_finite(codes);
    return {is_finite ? codes : splat(E4M3::kNanCode), is_finite ? values : splat(__builtin_nanf("")),
            values > 0 ? 1.0f / (values * boosted) : F32{}};
  }
};

struct MxScaler {
  static constexpr int kBlock = 32;
  static constexpr float global_scale = 1, boost = 1;
  int32_t top_exponent, carry;

  // Each rule adds to amax what makes its exponent go up at the right place.
  template <class Format>
  static MxScaler of(std::string_view rule) {
    const int32_t top = std::bit_cast<int32_t>(Format::kMax);
    const int32_t carry = rule == "ceil" ? ~top & 0x7FFFFF : rule == "rounded" ? 1 << (Format::kDroppedBits - 1) : 0;
    return {(top >> 23) - 127, carry};
  }

  KERNPROOF_INLINE BlockScales operator()(I32 amax) const {
    const I32 is_finite = amax < 0x7F800000, codes = max(I32((U32(amax) + carry) >> 23) - top_exponent, I32{});
    return {codes | ~is_finite, is_finite ? decode_e8m0(codes) : splat(__builtin_nanf("")), F32((254 - codes) << 23)};
  }
};

// Calls body.operator()<Format>() with the format of an MX scheme's codes.
template <class Body>
void with_mx_format(std::string_view scheme, Body&& body) {
  if (scheme == "mxfp4") return body.template operator()<E2M1>();
  if (scheme == "mxfp8") return body.template operator()<E4M3>();
  return body.template operator()<E5M2>();
}

// The largest magnitudes of `Vectors` vectors of raw elements, folded into one in which the blocks keep their order.
template <int Block, int Vectors, class T>
KERNPROOF_INLINE F32 fold_magnitudes(const T* from) {
  constexpr int kElements = Vectors * sizeof(F32) / sizeof(T);
  using Bits = BitsOf<T>;
  if constexpr (Vectors == 1) {
    return F32(read_unaligned<I32>(from) & (sizeof(T) == 2 ? 0x7FFF7FFF : 0x7FFFFFFF));
  } else {
    const F32 a = fold_magnitudes<Block, Vectors / 2>(from),
              b = fold_magnitudes<Block, Vectors / 2>(from + kElements / 2);
    if constexpr (kElements <= Block) return F32(max(Bits(a), Bits(b)));
#if defined(KERNPROOF_AVX2)
    // Shuffles across the two halves are slow, so each half is folded by itself until the last step.
    if constexpr (kElements < kLanes * Block) {
      return F32(max(Bits(_mm256_shuffle_ps(a, b, 0x88)), Bits(_mm256_shuffle_ps(a, b, 0xDD))));
    }
    return F32(max(Bits(_mm256_permute2f128_ps(a, b, 0x21)), Bits(_mm256_blend_ps(a, b, 0xF0))));
#else
    return F32(max(Bits(every_other<0>(a, b)), Bits(every_other<1>(a, b))));
#endif
  }
}

// The float32 bits of the largest magnitude in each of kLanes blocks. NaN is the largest.
template <int Block, class T>
KERNPROOF_INLINE I32 block_amax(const T* from) {
  return as_float_bits<T>(I32(fold_magnitudes<Block, Block * sizeof(T) / 4>(from)));
}

// `run`, or if fewer than Count elements are left, a copy of those that is filled up with zeros.
template <class T, size_t Count>
KERNPROOF_INLINE const T* padded_if_short(const T* run, int64_t left, T (&copy)[Count]) {
  if (left >= int64_t(Count)) [[likely]]
    return run;
  std::memset(copy, 0, sizeof copy);
  return static_cast<const T*>(std::memcpy(copy, run, left * sizeof(T)));
}

// Of a number for each block, those for the pairs of elements from `start` on, which is a multiple of 2 * kLanes.
template <int Block>
KERNPROOF_INLINE F32 for_pairs(const float* of_blocks, uint64_t start) {
  const F32 first = splat(of_blocks[start / Block]);
  if constexpr (2 * kLanes <= Block) return first;
  return 2 * kLaneNumbers < Block ? first : splat(of_blocks[start / Block + 1]);
}

// One row's scales. Past its last block come zeros, up to a whole vector.
struct RowScales {
  std::vector<int8_t> codes;
  std::vector<float> values, inverses;

  explicit RowScales(int64_t blocks) : codes(blocks + kLanes), values(blocks + kLanes), inverses(blocks + kLanes) {}

  template <class Scaler, class T>
  void measure(const T* run, int64_t width, const Scaler scaler) {
    T copy[kLanes * Scaler::kBlock];
    int8_t* const to_codes = codes.data();
    float *const to_values = values.data(), *const to_inverses = inverses.data();
    for (int64_t block = 0; block * Scaler::kBlock < width; block += kLanes) {
      const int64_t start = block * Scaler::kBlock;
      store(to_values + block, F32(block_amax<Scaler::kBlock>(padded_if_short(run + start, width - start, copy))));
    }
    // In a loop of its own, several of these long chains of divisions are under way at once.
    for (int64_t block = 0; block * Scaler::kBlock < width; block += kLanes) {
      const BlockScales scales = scaler(I32(load(to_values + block)));
      store(to_codes + block, I32(U32(scales.codes) << 24) >> 24);
      store(to_values + block, scales.values);
      store(to_inverses + block, scales.inverses);
    }
  }
};

// Where the scales of the columns 4 * quad to 4 * quad + 3 of a row start. They are scales.stride(1) apart.
KERNPROOF_INLINE int8_t* tiled_quad(const Tensor& scales, int64_t row, int64_t quad) {
  const int64_t columns = scales.size(1);
  const int64_t place = row / 128 * 128 * columns + quad * 512 + row % 32 * 16 + row % 128 / 32 * 4;
  if (scales.stride(0) == columns && scales.stride(1) == 1) return scales.at<int8_t>() + place;
  return scales.at<int8_t>(place / columns, place % columns);
}

}  // namespace kernproof
