// quant_nvfp4 and quant_mx.
#include "blocks.h"
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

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
  F32 inverse = splat(inverses[start / Block]);
  if constexpr (std::is_same_v<Format, E2M1>) {
    if constexpr (2 * kLanes > Block) {
      inverse = [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
        return __builtin_shufflevector(inverse, splat(inverses[start / Block + 1]),
                                       (2 * I < Block ? I : I + kLanes)...);
      }(std::make_integer_sequence<int, kLanes>());
    }
    const auto [low, high] = load_pairs(from + start);
    const U32 both = e2m1_magnitude(abs(low) * inverse, boost) | e2m1_magnitude(abs(high) * inverse, boost) << 4;
    return I32(both & 0x77) | (I32(low) >> 28 & 8) | (I32(high) >> 24 & ~0x7F);
  } else {
    return Format::encode_in_range(min(max(load(from + start) * inverse, splat(-Format::kMax)), splat(Format::kMax)));
  }
}

template <class Format, int Block, class T>
void encode_row(const T* run, int8_t* codes, int64_t width, const float* inverses, float boost, int64_t ahead) {
  constexpr int kPerByte = std::is_same_v<Format, E2M1> ? 2 : 1, kQuarter = kLanes * kPerByte, kStep = 4 * kQuarter;
  T copy[kStep];
  for (int64_t i = 0; i < width; i += kStep) {
    prefetch_ahead(run + i, ahead, sizeof copy);
    const T* from = padded_if_short(run + i, width - i, copy);
    auto quarter = [&](int which) KERNPROOF_INLINE_LAMBDA {
      return encode_bytes<Format, Block>(from, which * kQuarter, inverses + size_t(i) / Block, boost);
    };
    const I8 bytes = pack_bytes(quarter(0), quarter(1), quarter(2), quarter(3));
    if (i + kStep <= width) [[likely]] {
      write_unaligned(codes + size_t(i) / kPerByte, bytes);
    } else {
      const I8 last = bytes;
      std::memcpy(codes + i / kPerByte, &last, (width - i) / kPerByte);
    }
  }
}

void write_scales(const int8_t* codes, const Tensor& scales, int64_t row, bool tiled) {
  const int64_t columns = scales.size(1), stride = scales.stride(1), piece = tiled ? 4 : columns;
  for (int64_t start = 0; start < columns; start += piece) {
    int8_t* to = tiled ? tiled_quad(scales, row, start / 4) : scales.at<int8_t>(row);
    if (stride != 1) {
      for (int64_t i = 0; i < piece; ++i) to[i * stride] = codes[start + i];
    } else if (tiled) {
      std::memcpy(to, codes + start, 4);
    } else {
      std::memcpy(to, codes, columns);
    }
  }
}

template <class Format, class Scaler>
void quantize(const Tensor& x, Scaler scaler, std::string_view layout, const Tensor& codes, const Tensor& scales) {
  const int64_t height = x.size(0), width = x.size(1), bytes = codes.size(1);
  if (height == 0 || width == 0) return;
  const bool tiled = layout == "tiled";
  with_float_type(x.dtype, [&]<class T> {
    parallel_for(height, width, [&](int64_t begin, int64_t end) {
      Staging<T> input(width, x.stride(1));
      Staging<int8_t> output(bytes, codes.stride(1));
      RowScales row_scales(scales.size(1));
      for (int64_t row = begin; row < end; ++row) {
        const T* run = input.read(x.at<T>(row), width);
        row_scales.measure(run, width, scaler);
        encode_row<Format, Scaler::kBlock>(run, output.writable(codes.at<int8_t>(row)), width,
                                           row_scales.inverses.data(), scaler.boost, x.stride(0) * sizeof(T));
        output.commit(codes.at<int8_t>(row), bytes);
        write_scales(row_scales.codes.data(), scales, row, tiled);
      }
    });
  });
  if (scales.size(0) == height) return;
  const std::vector<int8_t> padding(scales.size(1));
  for (int64_t row = height; row < scales.size(0); ++row) write_scales(padding.data(), scales, row, tiled);
}

void quant_nvfp4(Tensor x, Tensor global_scale, std::string_view layout, Tensor codes, Tensor scales) {
  quantize<E2M1>(x, Nvfp4Scaler{*global_scale.at<float>()}, layout, codes, scales);
}

void quant_mx(Tensor x, std::string_view format, std::string_view rule, std::string_view layout, Tensor codes,
              Tensor scales) {
  with_mx_format(format, [&]<class Format> { quantize<Format>(x, MxScaler::of<Format>(rule), layout, codes, scales); });
}

}  // namespace

KERNPROOF_EXPORT(quant_nvfp4)
KERNPROOF_EXPORT(quant_mx)

}  // namespace kernproof
