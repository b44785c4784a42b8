// The end of an op that is fused with a quantizer: a row of values becomes codes and scales.
#pragma once

#include <optional>

#include "quantize.h"
#include "two_vectors.h"

namespace kernproof {

// As integers, magnitudes order with NaN on top.
KERNPROOF_INLINE I32 magnitude_bits(F32 value) { return I32(abs(value)); }

// Four vectors, whose products with the factor are finite and round into the range. They have been rounded before, so
// a tie is as near to either side.
template <class Format, class Values>
KERNPROOF_INLINE I8 encode_four(const Values& values, int64_t from, float factor) {
#if defined(KERNPROOF_TRUNCATE)
  if constexpr (!std::is_same_v<Format, Int8>) {
    // Under float16's bias, a code is the top of a float16, subnormals included. Truncating first changes no rounding.
    const F32 scaled = splat(factor * (1.0f / (1 << (15 - Format::kBias))));
    auto codes = [&](int64_t two) KERNPROOF_INLINE_LAMBDA {
      I16 halves = truncate_to_halves(values.at(two) * scaled, values.at(two + kLanes) * scaled);
      if constexpr (Format::kMantissaBits == 3) halves += halves & 0x3FFF;  // over the exponent's unused bit
      return I16(halves + 0x80) >> 8;
    };
    const I8 bytes = in_order(narrow(codes(from), codes(from + kTwo)));
    return Format::kNanCode == -0x80 ? bytes & (bytes != -0x80) : bytes;
  }
#endif
  auto code = [&](int v)
                  KERNPROOF_INLINE_LAMBDA { return Format::encode_in_range(values.at(from + v * kLanes) * factor); };
  return pack_bytes(code(0), code(1), code(2), code(3));
}

// Rows of codes and scales. One for each thread. `Values` computes a row's values, from memory that is in cache:
// at(i) is the vector from element i on, and at(i, count) has zeros past so many lanes.
template <class Values>
class RowQuantizer {
 public:
  RowQuantizer(const Tensor& codes, const Tensor& scales, bool power_of_two, bool streams)
      : codes_(codes),
        scales_(scales),
        power_of_two_(power_of_two),
        streams_(streams),
        output_(width_, codes.stride(1)) {
    if (codes.dtype == DType::kInt8) {
      finish_ = &RowQuantizer::finish_as<Int8>;
    } else {
      with_fp8_format(codes.dtype, [&]<class Format> { finish_ = &RowQuantizer::finish_as<Format>; });
    }
  }

  bool has_one_scale() const { return scales_.size(1) == 1; }

  // Quantizes the values times `factor`, and meanwhile fetches `upcoming`, which has a byte for each of them.
  // A row that has one scale comes with the bits of its largest magnitude.
  void finish(int64_t row, Values values, int32_t amax, float factor, const void* upcoming) {
    (this->*finish_)(row, values, amax, factor, static_cast<const char*>(upcoming));
  }

 private:
  static KERNPROOF_INLINE I32 top_of(const Values& values, int64_t begin, int64_t end) {
    I32 top = {};
    for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) {
      auto two = [&](int64_t i) KERNPROOF_INLINE_LAMBDA {
        return max(magnitude_bits(values.at(i)), magnitude_bits(values.at(i + kLanes)));
      };
      top = max(top, max(two(begin), two(begin + kTwo)));
    }
    for (; begin + kLanes <= end; begin += kLanes) top = max(top, magnitude_bits(values.at(begin)));
    return begin < end ? max(top, magnitude_bits(values.at(begin, end - begin))) : top;
  }

  template <class Format>
  void finish_as(int64_t row, Values values, int32_t row_amax, float factor, const char* upcoming) {
    const int64_t groups = scales_.size(1), size = groups ? width_ / groups : 0, stride = scales_.stride(1);
    int8_t* const to = output_.writable(codes_.at<int8_t>(row));
    const Flow flow = {0, streams_};
    for (int64_t first = 0; first < groups; first += kLanes) {
      const int count = std::min<int64_t>(kLanes, groups - first);
      I32 amax = splat(row_amax);
      if (groups > 1) {
        I32 tops[kLanes] = {};
        for (int i = 0; i < count; ++i) tops[i] = top_of(values, (first + i) * size, (first + i + 1) * size);
        amax = reduce_each(tops, [](I32 a, I32 b) KERNPROOF_INLINE_LAMBDA { return max(a, b); });
      }
      const F32 steps = dynamic_scales(I32(F32(amax) * factor), Format::kMax, power_of_two_);
      const F32 inverses = factor / steps;
      float* const stored = scales_.at<float>(row, first);
      for (int i = 0; i < count; ++i) {
        stored[i * stride] = steps[i];
        int64_t at = (first + i) * size;
        const int64_t end = at + size;
        // Tiny, huge and non-finite values take the careful way.
        if (const float inverse = inverses[i]; inverse > 0x1p-100f && inverse < 0x1p127f) [[likely]] {
          for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
            prefetch_bytes(upcoming + at, 4 * kLanes);
            flow.put(to + at, encode_four<Format>(values, at, inverse));
          }
        }
        if (at < end) carefully<Format>(values, at, end, to, factor, steps[i]);
      }
    }
    output_.commit(codes_.at<int8_t>(row), width_);
  }

  template <class Format>
  __attribute__((noinline)) static void carefully(Values values, int64_t at, int64_t end, int8_t* to, float factor,
                                                  float scale) {
    auto codes = [&](F32 x) KERNPROOF_INLINE_LAMBDA { return Format::encode(x * factor / scale); };
    for (; at + kLanes <= end; at += kLanes) store(to + at, codes(values.at(at)));
    if (at < end) store(to + at, codes(values.at(at, end - at)), end - at);
  }

  const Tensor &codes_, &scales_;
  bool power_of_two_, streams_;
  int64_t width_ = codes_.size(1);
  Staging<int8_t> output_;
  void (RowQuantizer::*finish_)(int64_t, Values, int32_t, float, const char*);
};

}  // namespace kernproof
