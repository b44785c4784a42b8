// fake_quant. Nothing is encoded, so formats differ only in a few numbers, and share their loops.
#include "blocks.h"
#include "export.h"
#include "groups.h"

namespace kernproof {
namespace {

// The values of a format.
struct Values {
  float least, most;
  int32_t dropped_bits = 0, smallest_normal = 0;

  template <class Format>
  static Values of() {
    return {-Format::kMax, Format::kMax, Format::kDroppedBits, Format::kSmallestNormal};
  }

  KERNPROOF_INLINE F32 saturate(F32 value) const { return min(max(value, splat(least)), splat(most)); }

  // Adding a number whose last place is the spacing lets the adder round.
  template <bool IsInteger>
  KERNPROOF_INLINE F32 nearest(F32 value) const {
    const F32 rounder =
        IsInteger ? splat(0x1.8p23f)
                  : F32(U32(max(I32(value) & 0x7F800000, splat(smallest_normal))) + (dropped_bits << 23 | 1u << 22));
    return value + rounder - rounder;
  }
};

// to[i] = transform(run[i]) for 2 * kLanes elements, in whatever order is cheapest.
template <class T, class Transform>
KERNPROOF_INLINE void map_two_vectors(const T* run, T* to, Flow flow, Transform transform) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto [first, second] = load_pairs(run);
    store_pairs(to, {transform(first), transform(second)}, flow);
  } else {
    store_two(to, transform(load(run)), transform(load(run + kLanes)), flow);
  }
}

// With `fits` the scale came from the run's amax: nothing saturates, and the scale itself shows NaN and inf.
template <bool IsInteger, class T>
KERNPROOF_INLINE void round_run(const T* run, T* to, int64_t count, Values values, float scale, bool fits, Flow flow) {
  const float inverse = 1.0f / scale;
  auto transform = [=](F32 x) KERNPROOF_INLINE_LAMBDA {
    return multiply_add(x, F32{},
                        values.nearest<IsInteger>(values.saturate(x * inverse)) * scale);  // x * 0 shows NaN and inf
  };
  int64_t i = 0;
  for (; fits && i + 4 * kLanes <= count; i += 4 * kLanes) {
    auto in_range = [=](F32 x) KERNPROOF_INLINE_LAMBDA { return values.nearest<IsInteger>(x * inverse) * scale; };
    flow.fetch(run + i, 4 * kLanes * sizeof(T));
    map_two_vectors(run + i, to + i, flow, in_range);
    map_two_vectors(run + i + 2 * kLanes, to + i + 2 * kLanes, flow, in_range);
  }
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    flow.fetch(run + i, 2 * kLanes * sizeof(T));
    map_two_vectors(run + i, to + i, flow, transform);
  }
  for (; i < count; i += kLanes) {
    const int64_t left = min<int64_t>(count - i, kLanes);
    store(to + i, transform(load(run + i, left)), left);
  }
}

struct Scaling {
  const std::optional<Tensor>&scale, &zero_point;
  bool asymmetric, power_of_two;
};

template <bool IsInteger>
void by_groups(const Tensor& x, const Tensor& y, const Values values, Scaling scaling, Grouping grouping) {
  auto choose = [=](Range range, int64_t row, int64_t column, bool) KERNPROOF_INLINE_LAMBDA -> Affine {
    if (scaling.scale) {
      return {scaling.scale->broadcast<float>(row, column),
              scaling.zero_point ? scaling.zero_point->broadcast<int32_t>(row, column) : 0};
    }
    const Affine grid = scaling.asymmetric
                            ? fit_range(range, int32_t(values.least), int32_t(values.most - values.least))
                            : Affine{dynamic_scale(range.above, values.most, scaling.power_of_two), 0};
    return {std::isfinite(grid.scale) ? grid.scale : __builtin_nanf(""), grid.zero_point};
  };
  with_float_type(x.dtype, [&]<class T> {
    auto apply = [=](Affine grid, const T* run, T* to, int64_t count, Flow flow) KERNPROOF_INLINE_LAMBDA {
      Values shifted = values;
      shifted.least -= grid.zero_point;
      shifted.most -= grid.zero_point;
      round_run<IsInteger>(run, to, count, shifted, grid.scale, !grouping.is_static && !grouping.both_sides, flow);
    };
    for_each_group<T, T>(x, y, grouping, choose, apply);
  });
}

template <class Scaler, class T>
void round_blocks(const T* run, T* to, int64_t width, const Values values, const Scaler scaler, const RowScales& scales,
                  Flow flow) {
  constexpr int kBlock = Scaler::kBlock;
  const float *inverses = scales.inverses.data(), *steps = scales.values.data();
  auto under = [=](F32 inverse, F32 step) KERNPROOF_INLINE_LAMBDA {
    return [=](F32 x) KERNPROOF_INLINE_LAMBDA {
      return values.nearest<false>(values.saturate(x * inverse * scaler.boost)) * step * scaler.global_scale;
    };
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    flow.fetch(run + i, 2 * kLanes * sizeof(T));
    const auto transform = under(for_pairs<kBlock>(inverses, i), for_pairs<kBlock>(steps, i));
    if constexpr (2 * kLanes > kBlock) {
      const auto [first, second] = load_pairs(run + i);
      store_pairs(to + i, {transform(first), transform(second)}, flow);
    } else {
      map_two_vectors(run + i, to + i, flow, transform);
    }
  }
  if (i < width) store(to + i, under(splat(inverses[i / kBlock]), splat(steps[i / kBlock]))(load(run + i)));
}

template <class Scaler>
void by_blocks(const Tensor& x, const Tensor& y, Values values, Scaler scaler) {
  const int64_t width = x.size(1);
  with_float_type(x.dtype, [&]<class T> {
    parallel_for(x.size(0), width, [&](int64_t begin, int64_t end) {
      Staging<T> input(width, x.stride(1)), output(width, y.stride(1));
      const Flow flow = {x.stride(0) * x.itemsize, is_worth_streaming(x, y)};
      RowScales scales(width / Scaler::kBlock);
      for (int64_t row = begin; row < end; ++row) {
        const T* run = input.read(x.at<T>(row), width);
        scales.measure(run, width, scaler);
        round_blocks(run, output.writable(y.at<T>(row)), width, values, scaler, scales, flow);
        output.commit(y.at<T>(row), width);
      }
    });
  });
}

float fitting_global_scale(const Tensor& x) {
  Range range;
  with_float_type(x.dtype, [&]<class T> { range = measure_all<T>(x, false); });
  const float scale = dynamic_scale(range.above, E2M1::kMax * E4M3::kMax, false);
  return std::isfinite(scale) ? scale : __builtin_nanf("");
}

void fake_quant(Tensor x, std::string_view format, std::optional<Tensor> scale, std::optional<Tensor> zero_point,
                bool asymmetric, std::optional<int64_t> group_size, int64_t group_rows, bool per_tensor,
                bool power_of_two, std::string_view rule, Tensor y) {
  if (x.size(0) == 0 || x.size(1) == 0) return;
  if (format == "nvfp4") {
    return by_blocks(x, y, Values::of<E2M1>(), Nvfp4Scaler{scale ? *scale->at<float>() : fitting_global_scale(x)});
  }
  if (format.starts_with("mx")) {
    return with_mx_format(format,
                          [&]<class Format> { by_blocks(x, y, Values::of<Format>(), MxScaler::of<Format>(rule)); });
  }
  const Scaling scaling{scale, zero_point, asymmetric, power_of_two};
  const Grouping grouping{group_size, group_rows, per_tensor, scale.has_value(), asymmetric};
  if (format.starts_with("int")) {
    const Values int4 = asymmetric || zero_point ? Values{0, 15} : Values{-8, 7};
    return by_groups<true>(x, y, format == "int8" ? Values{-128, 127} : int4, scaling, grouping);
  }
  const Values e4m3 = format == "e4m3fn" ? Values::of<E4M3>() : Values::of<E4M3Fnuz>();
  by_groups<false>(x, y, format == "e5m2" ? Values::of<E5M2>() : e4m3, scaling, grouping);
}

}  // namespace

KERNPROOF_EXPORT(fake_quant)

}  // namespace kernproof
