// dequant. Each row is first brought into one form: a byte per code, and a float32 scale and zero point per group.
#include "blocks.h"
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

// Nibbles as int8: int4 codes as they are, and e2m1 as twice their values, which are whole. Writes whole vectors.
void unpack(const int8_t* packed, int64_t bytes, bool is_e2m1, int8_t* to) {
  constexpr int kStep = sizeof(I16) / 2;
  int8_t copy[kStep];
  for (int64_t i = 0; i < bytes; i += kStep) {
    const auto narrow = read_unaligned<Vector<uint8_t, kStep>>(padded_if_short(packed + i, bytes - i, copy));
    const U16 wide = widen_bytes(narrow);
    I8 codes = I8((wide | wide << 4) & 0x0F0F);
    if (is_e2m1) {
      const I8 field = codes & 7, magnitude = max(field, max(field + field - 4, I8((field == 7) & 12)));
      codes = codes > 7 ? -magnitude : magnitude;
    }
    write_unaligned(to + 2 * i, codes);
  }
}

// Any NaN becomes one whose low 16 bits are zero, for store_pairs.
KERNPROOF_INLINE float plain_nan(float value) { return value == value ? value : __builtin_nanf(""); }

struct Groups {
  const Tensor& scales;
  const std::optional<Tensor>& zero_points;
  int64_t count, rows;
  bool tiled, is_packed;
  std::vector<float> steps = std::vector<float>(count + kLanes), shifts = std::vector<float>(count, is_packed ? 8 : 0);
  std::vector<int8_t> codes = std::vector<int8_t>(count + kLanes);

  // Whether a code times its step and `factor` could be subnormal.
  bool is_tiny(float factor) const {
    I32 tiny = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const F32 step = load(steps.data() + i);
      tiny |= (kLaneNumbers < int32_t(std::min<int64_t>(count - i, kLanes))) & (step != 0.0f) &
              (abs(step * factor) < 0x1p-100f);
    }
    return lane_bits(tiny);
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
      store(steps.data() + i, value == value ? value * (is_packed ? 0.5f : 1.0f) : splat(__builtin_nanf("")));
    }
  }
};

// `Block` is the size of a group of e2m1 codes, which are too short to leave it open, and otherwise 0.
template <class Format, class T, int Block = 0>
void scale_row(const int8_t* codes, T* to, const Groups& groups, int64_t group_size, float global_scale) {
  const int64_t size = Block ? Block : group_size;
  const float *steps = groups.steps.data(), *shifts = groups.shifts.data();
  auto value_of = [=](I32 code, float step, [[maybe_unused]] float shift) KERNPROOF_INLINE_LAMBDA {
    if constexpr (Block == Nvfp4Scaler::kBlock) return to_floats(code) * step * global_scale;
    if constexpr (Block == MxScaler::kBlock) return to_floats(code) * step;
    if constexpr (std::is_same_v<Format, Int8>) return (to_floats(code) - shift) * step;
    return F32(I32(Format::decode(code)) & ~0xFFFF) * step;
  };
  const int64_t count = groups.count;
  int64_t group = 0;
#if defined(KERNPROOF_BFLOAT16_DOT)
  if constexpr (std::is_same_v<T, BFloat16>) {
    constexpr int kAtOnce = Block == kLanes ? 2 : 1;
    const bool may_flush = has_bfloat16_dot() && kAtOnce * size % (2 * kLanes) == 0 && !groups.is_tiny(global_scale);
    for (; may_flush && group + kAtOnce <= count; group += kAtOnce) {
      const float step = steps[group], other_step = steps[group + kAtOnce - 1], shift = shifts[group];
      for (const T* const end = to + kAtOnce * size; to < end; to += 2 * kLanes, codes += 2 * kLanes) {
        store_flushing(to, value_of(load(codes), step, shift), value_of(load(codes + kLanes), other_step, shift));
      }
    }
  }
#endif
  for (; group < count; ++group, codes += size, to += size) {
    auto value = [&, step = steps[group], shift = shifts[group]](I32 code)
                     KERNPROOF_INLINE_LAMBDA { return value_of(code, step, shift); };
    int64_t i = 0;
    if constexpr (std::is_same_v<T, BFloat16>) {
      for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
        const I32 pairs = I32(widen_bytes(read_unaligned<Vector<uint8_t, 2 * kLanes>>(codes + i)));
        store_pairs(to + i, {value(I32(U32(pairs) << 24) >> 24), value(I32(U32(pairs) << 8) >> 24)});
      }
    }
    for (; i + kLanes <= size; i += kLanes) store(to + i, value(load(codes + i)));
    if (i < size) store(to + i, value(load(codes + i, size - i)), size - i);
  }
}

void dequant(Tensor codes, Tensor scales, std::optional<Tensor> zero_points, std::optional<Tensor> global_scale,
             std::optional<std::string_view>, int64_t group_rows, std::string_view layout, DType, Tensor values) {
  const int64_t height = values.size(0), width = values.size(1), bytes = codes.size(1);
  if (height == 0 || width == 0) return;
  const bool is_packed = codes.dtype == DType::kUInt8, in_blocks = scales.dtype != DType::kFloat32;
  const int64_t block = scales.dtype == DType::kE8M0 ? MxScaler::kBlock : Nvfp4Scaler::kBlock;
  const int64_t count = in_blocks ? width / block : scales.rank == 2 ? scales.size(1) : 1;
  const float factor = global_scale ? *global_scale->at<float>() : 1.0f;
  with_float_type(values.dtype, [&]<class T> {
    auto scale = scale_row<Int8, T>;
    if (is_packed && in_blocks) {
      scale = global_scale ? scale_row<Int8, T, Nvfp4Scaler::kBlock> : scale_row<Int8, T, MxScaler::kBlock>;
    } else if (!is_packed && codes.dtype != DType::kInt8) {
      with_fp8_format(codes.dtype, [&]<class Format> { scale = scale_row<Format, T>; });
    }
    parallel_for(height, width, [&](int64_t begin, int64_t end) {
      Staging<int8_t> input(bytes, codes.stride(1));
      Staging<T> output(width, values.stride(1));
      Groups groups{scales, zero_points, count, group_rows, layout == "tiled", is_packed};
      std::vector<int8_t> unpacked(is_packed ? width + sizeof(I8) : 0);
      for (int64_t row = begin; row < end; ++row) {
        const int8_t* run = input.read(codes.at<int8_t>(row), bytes);
        if (is_packed) unpack(run, bytes, in_blocks, unpacked.data());
        groups.read(row);
        scale(is_packed ? unpacked.data() : run, output.writable(values.at<T>(row)), groups, width / count, factor);
        output.commit(values.at<T>(row), width);
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(dequant)

}  // namespace kernproof
