// One expert's matrix, plain or quantized, as the weights of a gemm `Product`.
#pragma once

#include "formats.h"
#include "gemm/grouped.h"
#include "gemm/int4.h"
#include "gemm/rows.h"

namespace kernproof::gemm {

inline Tensor expert_of(const Tensor& stacked, int64_t expert) {
  Tensor matrix = stacked;
  matrix.bytes += expert * stacked.stride(0) * stacked.itemsize;
  matrix.rank = 2, ++matrix.sizes, ++matrix.strides;
  return matrix;
}

struct Expert {
  Tensor matrix, scales;
  int64_t group_rows;
  float global_scale;
};

template <class T>
struct PlainWeights {
  using Arithmetic = Floats;
  using Stored = T;
  static constexpr int kChunk = 32;

  explicit PlainWeights(const Expert& expert) : matrix(expert.matrix) {}

  Tensor matrix;
  int64_t width = matrix.size(1), columns = matrix.size(0), depth = round_up(width, kChunk);

  static void reorder(float*) {}
  static KERNPROOF_INLINE F32 cells_of(const T* from) { return load(from); }

  void read_weights(int64_t n, int64_t start, int64_t count, float* to) const {
    const T* const from = matrix.at<T>(n, start);
    const int64_t present = std::min(count, width - start), stride = matrix.stride(1);
    int64_t i = 0;
    for (; stride == 1 && i + kChunk <= present; i += kChunk) {
      unrolled<kChunk / kLanes>(
          [&](auto v) KERNPROOF_INLINE_LAMBDA { store(to + i + v * kLanes, load(from + i + v * kLanes)); });
    }
    for (; i < count; ++i) to[i] = i < present ? to_float(from[i * stride]) : 0.0f;
  }

  StoredBytes stored_bytes(int64_t n, int64_t start, int64_t count) const {
    return {reinterpret_cast<const char*>(matrix.at<T>(n, start)), count * int64_t(sizeof(T))};
  }
};

#if defined(KERNPROOF_BFLOAT16_DOT)
// Contiguous rows of whole vectors of bfloat16.
struct PairedWeights {
  using Arithmetic = BFloat16Pairs;
  using Stored = BFloat16;
  static constexpr int kChunk = kLanes;

  Tensor matrix;
  int64_t columns = matrix.size(0), depth = matrix.size(1) / 2;

  static KERNPROOF_INLINE F32 cells_of(const BFloat16* from) { return read_unaligned<F32>(from); }

  void read_weights(int64_t n, int64_t start, int64_t count, float* to) const {
    const BFloat16* const from = matrix.at<BFloat16>(n, 2 * start);
    for (int64_t k = 0; k < count; k += kLanes) store(to + k, cells_of(from + 2 * k));
  }

  StoredBytes stored_bytes(int64_t n, int64_t start, int64_t count) const {
    return {reinterpret_cast<const char*>(matrix.at<BFloat16>(n, 2 * start)), 4 * count};
  }
};
#endif

// A decoder turns a chunk of 32 codes into their values over kFactor, in the order that `reorder` gives.
struct Int8Chunks {
  static constexpr int kBytes = 32;
  static constexpr float kFactor = 1;
  static void reorder(float*) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[32 / kLanes]) const {
    unrolled<32 / kLanes>([&](auto v) KERNPROOF_INLINE_LAMBDA {
      values[v] = to_floats(load(static_cast<const int8_t*>(bytes) + v * kLanes));
    });
  }
};

// Moved into a float16's fields, an e4m3fn code has its value over 256, subnormals included.
struct E4M3Chunks {
  static constexpr int kBytes = 32;
  static constexpr float kFactor = 256;
  static void reorder(float*) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[32 / kLanes]) const {
    unrolled<16 / kLanes>([&](auto v) KERNPROOF_INLINE_LAMBDA {
      const U16 codes = U16(Words::cells_of_weights(static_cast<const int8_t*>(bytes) + 2 * v * kLanes));
      const auto halves =
          std::bit_cast<std::array<Half, 2 * kLanes>>(U16((codes << 7 & 0xBF80) | U16((codes & 0x7F) == 0x7F)));
      values[2 * v] = load(halves.data()), values[2 * v + 1] = load(halves.data() + kLanes);
    });
  }
};

struct Int4Chunks : Int4Decoder {
  static constexpr int kBytes = 16;
  static constexpr float kFactor = 1;
  static void reorder(float* chunk) { to_decoded_order(chunk); }

  KERNPROOF_INLINE Int4Chunks() : Int4Decoder(8) {}
};

struct Fp4Chunks : Int4Decoder {
  static constexpr int kBytes = 16;
  static constexpr float kFactor = 1;
  static void reorder(float* chunk) { to_decoded_order(chunk); }

#if defined(KERNPROOF_AVX2) || defined(KERNPROOF_NEON)
  // The bytes of e2m1's values as bfloat16.
  static constexpr uint8_t kLow[16] = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0, 0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
  static constexpr uint8_t kHigh[16] = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                        0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};

  KERNPROOF_INLINE Fp4Chunks() : Int4Decoder(kLow, kHigh) {}
#else
  KERNPROOF_INLINE Fp4Chunks() : Int4Decoder(0) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[kVectors]) const {
    auto value = [](I32 codes) KERNPROOF_INLINE_LAMBDA {
#if defined(KERNPROOF_AVX512)
      return look_up(E2M1::decode_finite(kLaneNumbers), codes);
#else
      return E2M1::decode_finite(codes);
#endif
    };
    unrolled<kVectors / 2>([&](auto i) KERNPROOF_INLINE_LAMBDA {
      const I32 pairs = load(static_cast<const uint8_t*>(bytes) + i * kLanes);
      values[2 * i] = value(pairs), values[2 * i + 1] = value(pairs >> 4);
    });
  }
#endif
};

// The value of each code of an e8m0 or e4m3fn scale.
inline const float* values_of_scales(DType dtype) {
  static const auto tables = [] {
    std::array<float, 512> values;
    for (int code = 0; code < 256; code += kLanes) {
      store(&values[code], decode_e8m0(kLaneNumbers + code));
      store(&values[256 + code], E4M3::decode(kLaneNumbers + code));
    }
    return values;
  }();
  return &tables[dtype == DType::kE4M3 ? 256 : 0];
}

template <class Decoder>
struct ExpertCodes {
  using Arithmetic = Floats;
  static constexpr int kChunk = 32;
  static constexpr int kChunkBytes = Decoder::kBytes;

  struct Group : Decoder {
    F32 scale;
  };

  Tensor matrix, scales;
  int64_t group_rows;
  float global_scale;
  const float* scale_values = values_of_scales(scales.dtype);
  int64_t width = matrix.size(1) * (kChunk / kChunkBytes), group_size = width ? width / scales.size(1) : 1;

  KERNPROOF_INLINE float scale(int64_t n, int64_t index) const {
    if constexpr (std::is_same_v<Decoder, Fp4Chunks>) return scale_values[*scales.at<uint8_t>(n, index)] * global_scale;
    return *scales.at<float>(group_rows == 1 ? n : n / group_rows, index) * Decoder::kFactor;
  }
  KERNPROOF_INLINE Group group(int64_t n, int64_t index) const { return {Decoder(), splat(scale(n, index))}; }

  void read_mixed(int64_t n, int64_t k, float* to) const {
    constexpr int kPerByte = kChunk / kChunkBytes;
    // In contiguous rows the bytes past the end are the next row's. Their values are dropped.
    const bool may_overhang = matrix.stride(1) == 1 && matrix.stride(0) == matrix.size(1) &&
                              k / kPerByte + kChunkBytes <= (matrix.size(0) - n) * matrix.size(1);
    F32 values[kChunk / kLanes], steps[kChunk / kLanes] = {};
    if (may_overhang) {
      Decoder().decode(matrix.at<char>(n, k / kPerByte), values);
    } else {
      Decoder().decode(gather_bytes<kChunkBytes>(matrix, n, k / kPerByte).data(), values);
    }
    const int present = std::min<int64_t>(kChunk, width - k);
    int64_t index = group_size == width ? 0 : k / group_size;
    for (int64_t begin = index * group_size - k; begin < present; begin += group_size, ++index) {
      const F32 step = splat(scale(n, index));
      const int first = std::max<int64_t>(begin, 0);
      unrolled<kChunk / kLanes>(
          [&](auto v) KERNPROOF_INLINE_LAMBDA { steps[v] = load(&kCodes[v * kLanes]) >= first ? step : steps[v]; });
    }
    unrolled<kChunk / kLanes>([&](auto v) KERNPROOF_INLINE_LAMBDA {
      store(to + v * kLanes, load(&kCodes[v * kLanes]) < present ? values[v] * steps[v] : F32{});
    });
  }

  // Which of a chunk's codes is decoded into each place.
  static constexpr auto kCodes = [] {
    std::array<int32_t, kChunk> codes = {};
    for (int place = 0; place < kChunk; ++place)
      codes[place] = kChunkBytes == kChunk ? place : Int4Decoder::code_at(place);
    return codes;
  }();
};

template <class Decoder>
struct QuantizedWeights : GroupedWeights<ExpertCodes<Decoder>> {
  explicit QuantizedWeights(const Expert& expert)
      : GroupedWeights<ExpertCodes<Decoder>>{{expert.matrix, expert.scales, expert.group_rows, expert.global_scale}} {}

  static void reorder(float* chunk) { Decoder::reorder(chunk); }
};

}  // namespace kernproof::gemm
