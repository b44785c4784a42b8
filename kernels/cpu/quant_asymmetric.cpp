// quant_int8_asymmetric.
#include "export.h"
#include "groups.h"

namespace kernproof {
namespace {

void quant_int8_asymmetric(Tensor x, std::optional<Tensor> scale, std::optional<Tensor> zero_point,
                           std::optional<int64_t> group_size, int64_t group_rows, bool per_tensor, Tensor codes,
                           Tensor scales, Tensor zero_points) {
  auto choose = [&](Range range, int64_t row, int64_t column, bool is_first) KERNPROOF_INLINE_LAMBDA {
    const Affine grid = scale ? Affine{scale->broadcast<float>(row, column),
                                       zero_point ? zero_point->broadcast<int32_t>(row, column) : 0}
                              : fit_range(range, -128, 255);
    if (is_first) {
      *scales.at<float>(row, column) = grid.scale;
      *zero_points.at<int32_t>(row, column) = grid.zero_point;
    }
    return grid;
  };
  const bool is_static = scale.has_value();
  with_float_type(x.dtype, [&]<class T> {
    auto apply = [=](Affine grid, const T* run, int8_t* to, int64_t count, Flow flow) KERNPROOF_INLINE_LAMBDA {
      const F32 inverse = splat(1.0f / grid.scale);
      const I32 shift = splat(grid.zero_point);
      if (!is_static && std::isfinite(grid.scale)) {
        // The rounded zero point can move either end a step out of range, which narrowing puts right.
        int64_t i = 0;
        for (; std::is_same_v<T, BFloat16> && i + 4 * kLanes <= count; i += 4 * kLanes) {
          flow.fetch(run + i, 4 * kLanes * sizeof(T));
          auto words = [&](const T* from) KERNPROOF_INLINE_LAMBDA {
            return Int8::round_bfloat16(read_unaligned<I16>(from), inverse) + int16_t(grid.zero_point);
          };
          flow.put(to + i, in_order(narrow(words(run + i), words(run + i + 2 * kLanes))));
        }
        return encode_run(run + i, to + i, count - i, flow,
                          [&](F32 value) KERNPROOF_INLINE_LAMBDA { return round_to_int(value * inverse) + shift; });
      }
      const F32 least = to_floats(-128 - shift), most = to_floats(127 - shift);
      encode_run(run, to, count, flow, [&](F32 value) KERNPROOF_INLINE_LAMBDA {
        return (round_to_int(min(max(value * inverse, least), most)) & (value == value)) + shift;
      });
    };
    for_each_group<T, int8_t>(x, codes, {group_size, group_rows, per_tensor, is_static, true}, choose, apply);
  });
}

}  // namespace

KERNPROOF_EXPORT(quant_int8_asymmetric)

}  // namespace kernproof
