// quant_nvfp4 and quant_mx.
#include "block_codes.h"
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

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
      const Flow flow = {x.stride(0) * x.itemsize, is_worth_streaming(x, codes)};
      RowScales row_scales(scales.size(1));
      for (int64_t row = begin; row < end; ++row) {
        const T* run = input.read(x.at<T>(row), width);
        row_scales.measure(run, width, scaler);
        encode_row<Format, Scaler::kBlock>(run, output.writable(codes.at<int8_t>(row)), width,
                                           row_scales.inverses.data(), scaler.boost, flow);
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
