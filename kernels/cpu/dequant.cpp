// dequant. A row's scales and zero points are first brought into one form: a float32 for each group.
#include "blocks.h"
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

// Any NaN becomes one whose low 16 bits are zero, for store_pairs.
KERNPROOF_INLINE float plain_nan(float value) { return value == value ? value : __builtin_nanf(""); }

struct Groups {
  const Tensor& scales;
  const std::optional<Tensor>& zero_points;
  int64_t count, rows;
  bool tiled, is_packed;
  std::vector<float> steps = std::vector<float>(count + kLanes), shifts = std::vector<float>(count, is_packed ? 8 : 0);
  std::vector<int8_t> codes = std::vector<int8_t>(count + kLanes);

  // Whether the processor has `round_flushing`, and no code times its step and `factor` can be subnormal.
  bool may_flush([[maybe_unused]] float factor) const {
#if defined(KERNPROOF_BFLOAT16_DOT)
    if (!has_bfloat16_dot()) return false;
    I32 tiny = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const F32 step = load(steps.data() + i);
      tiny |= (kLaneNumbers < int32_t(std::min<int64_t>(count - i, kLanes))) & (step != 0.0f) &
              (abs(step * factor) < 0x1p-100f);
    }
    return !lane_bits(tiny);
#else
    return false;
#endif
  }

  void read(int64_t row) {
    if (scales.dtype == DType::kFloat32) {
      const int64_t band = row / rows;
      const Tensor given = scales;  // copies that no store can alias stay in registers
      for (int64_t i = 0; i < count; ++i) steps[i] = plain_nan(given.broadcast<float>(band, i));
      if (!zero_points) return;
      const Tensor zeros = *zero_points;
      for (int64_t i = 0; i < count; ++i) shifts[i] = zeros.broadcast<int32_t>(band, i);
      return;
    }
    const int64_t stride = scales.stride(1), piece = tiled ? 4 : count;
    int8_t* const to = codes.data();
    for (int64_t start = 0; start < count; start += piece) {
      const int8_t* from = tiled ? tiled_quad(scales, row, start / 4) : scales.at<int8_t>(row);
      if (stride == 1 && !tiled) {
        std::memcpy(to, from, piece);
      } else {
        for (int64_t i = 0; i < piece; ++i) to[start + i] = from[i * stride];
      }
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const I32 code = load(to + i);
      const F32 value = scales.dtype == DType::kE8M0 ? decode_e8m0(code & 0xFF) : E4M3::decode(code);
      store(steps.data() + i, value == value ? value : splat(__builtin_nanf("")));
    }
  }
};

// Where the results of a row go.
template <class T>
struct Target {
  T* values;
  Flow flow;
  bool may_flush;

  KERNPROOF_INLINE void put(int64_t i, F32 first, F32 second) const {
#if defined(KERNPROOF_BFLOAT16_DOT)
    if (std::is_same_v<T, BFloat16> && may_flush) return flow.put(values + i, round_flushing(first, second));
#endif
    store_two(values + i, first, second, flow);
  }

  KERNPROOF_INLINE void put(int64_t i, Pairs pairs) const {
    if (!may_flush) return store_pairs(values + i, pairs, flow);
    put(i, in_turns<0>(pairs.first, pairs.second), in_turns<1>(pairs.first, pairs.second));
  }
};

template <class Format, class T>
void scale_bytes(const int8_t* codes, const Target<T> to, const Groups& groups, int64_t size, float) {
  const float *steps = groups.steps.data(), *shifts = groups.shifts.data();
  for (int64_t i = 0, end = size, left = groups.count; left > 0; --left, i = end, end += size) {
    auto value = [step = *steps++, shift = *shifts++](I32 code) KERNPROOF_INLINE_LAMBDA {
      if constexpr (std::is_same_v<Format, Int8>) return (to_floats(code) - shift) * step;
      return Format::decode(code) * step;
    };
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      to.flow.fetch(codes + i, 1);
      if constexpr (std::is_same_v<Format, E4M3> || std::is_same_v<Format, E5M2>) {
        constexpr float kUnit = std::is_same_v<Format, E4M3> ? kE4M3OverHalf : 1.0f;
        F32 first, second;
        widen_halves(load_fp8_as_half(codes + i, std::is_same_v<Format, E5M2>), first, second);
        to.put(i, first * kUnit * steps[-1], second * kUnit * steps[-1]);
      } else {
        to.put(i, value(load(codes + i)), value(load(codes + i + kLanes)));
      }
    }
    for (; i + kLanes <= end; i += kLanes) store(to.values + i, value(load(codes + i)));
    if (i < end) store(to.values + i, value(load(codes + i, end - i)), end - i);
  }
}

// The values of the low four bits of each lane.
template <class ValueOf>
KERNPROOF_INLINE F32 of_nibbles(I32 codes, ValueOf value_of) {
#if defined(KERNPROOF_LOOK_UP)
  if constexpr (kLanes == 16) return look_up(value_of(kLaneNumbers), codes);
#endif
  return value_of(codes & 15);
}

KERNPROOF_INLINE F32 decode_e2m1(I32 codes) {
#if defined(KERNPROOF_LOOK_UP)
  const F32 found = look_up(E2M1::decode_finite(kLaneNumbers), codes);
  return kLanes == 16 ? found : F32(U32(found) | U32(codes) >> 3 << 31);
#else
  return E2M1::decode_finite(codes);
#endif
}

template <class T>
void scale_int4(const int8_t* codes, const Target<T> to, const Groups& groups, int64_t size, float) {
  const float *steps = groups.steps.data(), *shifts = groups.shifts.data();
  for (int64_t i = 0, end = size, left = groups.count; left > 0; --left, end += size) {
    auto value_of = [step = *steps++, shift = *shifts++](I32 code)
                        KERNPROOF_INLINE_LAMBDA { return (to_floats(code) - shift) * step; };
    auto put_one = [&] { to.values[i] = from_float<T>(value_of(splat(codes[i / 2] >> i % 2 * 4 & 15))[0]), ++i; };
    if (i % 2) [[unlikely]]
      put_one();
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      to.flow.fetch(codes + (i >> 1), 1);
      const I32 both = load(codes + (i >> 1));
      to.put(i, Pairs{of_nibbles(both, value_of), of_nibbles(both >> 4, value_of)});
    }
    if (const int64_t bytes = (end - i) / 2) {
      T last[2 * kLanes];
      const I32 both = load(codes + i / 2, bytes);
      store_pairs(last, {of_nibbles(both, value_of), of_nibbles(both >> 4, value_of)});
      std::copy_n(last, 2 * bytes, to.values + i), i += 2 * bytes;
    }
    if (i < end) [[unlikely]]
      put_one();
  }
}

template <int Block, class T>
void scale_e2m1(const int8_t* codes, const Target<T> to, const Groups& groups, int64_t, float global_scale) {
  const float* const steps = groups.steps.data();
  auto values = [=](I32 both, int64_t i) KERNPROOF_INLINE_LAMBDA {
    const F32 step = for_pairs<Block>(steps, i);
    const Pairs scaled = {decode_e2m1(both) * step, decode_e2m1(both >> 4) * step};
    return Block == MxScaler::kBlock ? scaled : Pairs{scaled.first * global_scale, scaled.second * global_scale};
  };
  const int64_t width = groups.count * Block;
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    to.flow.fetch(codes + (i >> 1), 1);
    to.put(i, values(load(codes + (i >> 1)), i));
  }
  if (i < width) {
    const auto [first, second] = values(load(codes + i / 2, kLanes / 2), i);
    store(to.values + i, in_turns<0>(first, second));
  }
}

void dequant(Tensor codes, Tensor scales, std::optional<Tensor> zero_points, std::optional<Tensor> global_scale,
             std::optional<std::string_view>, int64_t group_rows, std::string_view layout, DType, Tensor values) {
  const int64_t height = values.size(0), width = values.size(1), bytes = codes.size(1);
  if (height == 0 || width == 0) return;
  const bool is_packed = codes.dtype == DType::kUInt8, in_blocks = scales.dtype != DType::kFloat32;
  const int64_t block = scales.dtype == DType::kE8M0 ? MxScaler::kBlock : Nvfp4Scaler::kBlock;
  const int64_t count = in_blocks ? width / block : scales.rank == 2 ? scales.size(1) : 1;
  const float factor = global_scale ? plain_nan(*global_scale->at<float>()) : 1.0f;
  const Flow flow = {codes.stride(0) * std::max<int64_t>(1, 4096 / bytes), is_worth_streaming(codes, values)};
  with_float_type(values.dtype, [&]<class T> {
    auto scale = scale_bytes<Int8, T>;
    if (is_packed && in_blocks) {
      scale = global_scale ? scale_e2m1<Nvfp4Scaler::kBlock, T> : scale_e2m1<MxScaler::kBlock, T>;
    } else if (is_packed) {
      scale = scale_int4<T>;
    } else if (codes.dtype != DType::kInt8) {
      with_fp8_format(codes.dtype, [&]<class Format> { scale = scale_bytes<Format, T>; });
    }
    parallel_for(height, width, [&](int64_t begin, int64_t end) {
      Staging<int8_t> input(bytes, codes.stride(1));
      Staging<T> output(width, values.stride(1));
      Groups groups{scales, zero_points, count, group_rows, layout == "tiled", is_packed};
      for (int64_t row = begin; row < end; ++row) {
        groups.read(row);
        const Target<T> to = {output.writable(values.at<T>(row)), flow,
                              std::is_same_v<T, BFloat16> && groups.may_flush(factor)};
        scale(input.read(codes.at<int8_t>(row), bytes), to, groups, width / count, factor);
        output.commit(values.at<T>(row), width);
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(dequant)

}  // namespace kernproof
