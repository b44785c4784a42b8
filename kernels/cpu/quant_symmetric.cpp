// quant_int8 and quant_fp8.
#include "export.h"
#include "parallel.h"
#include "quantize.h"

namespace kernproof {
namespace {

template <class Format, class T>
struct Quantizer {
  const Tensor &x, &codes, &scales;
  int64_t group_rows, group_size;
  bool power_of_two;
  int64_t height = x.size(0), width = x.size(1), groups = scales.size(1);
  bool streams = is_worth_streaming(x, codes);

  // Calls body(row, its elements, its codes, their flow) for every row.
  template <class Body>
  void for_each_row(Body body) const {
    parallel_for(height, width, [&](int64_t begin, int64_t end) {
      Staging<T> input(width, x.stride(1));
      Staging<int8_t> output(width, codes.stride(1));
      const int64_t row_bytes = x.stride(0) * sizeof(T);
      const Flow flow = {row_bytes * std::max<int64_t>(1, 2048 / std::max<int64_t>(width, 1)), streams};
      for (int64_t row = begin; row < end; ++row) {
        body(row, input.read(x.at<T>(row), width), output.writable(codes.at<int8_t>(row)), flow);
        output.commit(codes.at<int8_t>(row), width);
      }
    });
  }

  void whole_rows() const {
    for_each_row([&](int64_t row, const T* run, int8_t* to, Flow flow) KERNPROOF_INLINE_LAMBDA {
      const float scale = *scales.at<float>(row) = dynamic_scale<Format>(amax_bits(run, width), power_of_two);
      quantize_in_range<Format>(run, to, width, 1.0f / scale, flow);
    });
  }

  void within_rows() const {
    for_each_row([&](int64_t row, const T* run, int8_t* to, Flow flow) KERNPROOF_INLINE_LAMBDA {
      const int64_t size = group_size, stride = scales.stride(1);
      for (int64_t first = 0; first < groups; first += kLanes, run += kLanes * size, to += kLanes * size) {
        const int count = std::min<int64_t>(kLanes, groups - first);
        const I32 amax = amax_bits_of_each<T>([&](int i) { return run + i * size; }, count, size);
        const F32 steps = dynamic_scales(amax, Format::kMax, power_of_two), inverses = 1.0f / steps;
        float* const stored = scales.at<float>(row, first);
        for (int i = 0; i < count; ++i) {
          stored[i * stride] = steps[i];
          quantize_in_range<Format>(run + i * size, to + i * size, size, inverses[i], flow);
        }
      }
    });
  }

  int32_t block_amax(int64_t begin, int64_t end, int64_t group, Staging<T>& input) const {
    int32_t top = 0;
    for (int64_t row = begin; row < end; ++row) {
      top = max(top, amax_bits(input.read(x.at<T>(row, group * group_size), group_size), group_size));
    }
    return top;
  }

  // A block is encoded as soon as it is measured, while it is still in cache.
  void in_blocks() const {
    parallel_for(scales.size(0) * groups, std::min(group_rows, height) * group_size, [&](int64_t begin, int64_t end) {
      Staging<T> input(group_size, x.stride(1));
      Staging<int8_t> output(group_size, codes.stride(1));
      for (int64_t block = begin; block < end; ++block) {
        const int64_t group = block % groups, top = block / groups * group_rows,
                      bottom = std::min(top + group_rows, height);
        const float scale = *scales.at<float>(block / groups, group) =
            dynamic_scale<Format>(block_amax(top, bottom, group, input), power_of_two);
        for (int64_t row = top; row < bottom; ++row) {
          int8_t* to = codes.at<int8_t>(row, group * group_size);
          const T* run = input.read(x.at<T>(row, group * group_size), group_size);
          quantize_in_range<Format>(run, output.writable(to), group_size, 1.0f / scale,
                                    {group_size * x.itemsize, streams});
          output.commit(to, group_size);
        }
      }
    });
  }

  void whole_tensor() const {
    int32_t top = 0;
    parallel_for(height, width, [&](int64_t begin, int64_t end) {
      Staging<T> input(width, x.stride(1));
      const int32_t share = block_amax(begin, end, 0, input);
#pragma omp critical
      top = max(top, share);
    });
    const float scale = *scales.at<float>() = dynamic_scale<Format>(top, power_of_two);
    for_each_row([&](int64_t, const T* run, int8_t* to, Flow flow) {
      quantize_in_range<Format>(run, to, width, 1.0f / scale, flow);
    });
  }

  void with_static(const Tensor& scale) const {
    for (int64_t row = 0; row < scales.size(0); ++row) {
      for (int64_t group = 0; group < groups; ++group)
        *scales.at<float>(row, group) = scale.broadcast<float>(row, group);
    }
    for_each_row([&](int64_t row, const T* run, int8_t* to, Flow flow) {
      for (int64_t group = 0; group < groups; ++group, run += group_size, to += group_size)
        quantize_saturating<Format>(run, to, group_size, *scales.at<float>(row / group_rows, group), flow);
    });
  }
};

template <class Format>
void quantize(const Tensor& x, const std::optional<Tensor>& scale, std::optional<int64_t> group_size,
              int64_t group_rows, bool per_tensor, bool power_of_two, const Tensor& codes, const Tensor& scales) {
  with_float_type(x.dtype, [&]<class T> {
    const Quantizer<Format, T> quantizer{
        x, codes, scales, per_tensor ? x.size(0) : group_rows, group_size.value_or(x.size(1)), power_of_two};
    if (scale) return quantizer.with_static(*scale);
    if (per_tensor) return quantizer.whole_tensor();
    if (group_rows > 1) return quantizer.in_blocks();
    return scales.size(1) == 1 ? quantizer.whole_rows() : quantizer.within_rows();
  });
}

void quant_int8(Tensor x, std::optional<Tensor> scale, std::optional<int64_t> group_size, int64_t group_rows,
                bool per_tensor, bool power_of_two, Tensor codes, Tensor scales) {
  quantize<Int8>(x, scale, group_size, group_rows, per_tensor, power_of_two, codes, scales);
}

void quant_fp8(Tensor x, std::optional<Tensor> scale, std::optional<int64_t> group_size, int64_t group_rows,
               bool per_tensor, bool power_of_two, DType dtype, Tensor codes, Tensor scales) {
  with_fp8_format(dtype, [&]<class Format> {
    quantize<Format>(x, scale, group_size, group_rows, per_tensor, power_of_two, codes, scales);
  });
}

}  // namespace

KERNPROOF_EXPORT(quant_int8)
KERNPROOF_EXPORT(quant_fp8)

}  // namespace kernproof
