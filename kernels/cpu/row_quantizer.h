// The end of an op that is fused with a quantizer: a row of float32, still in cache, becomes codes and scales.
#pragma once

#include <optional>

#include "quantize.h"
#include "two_vectors.h"

namespace kernproof {

// Four vectors, whose products with the factor are finite and round into the range. They have been rounded before, so
// a tie is as near to either side.
template <class Format>
KERNPROOF_INLINE I8 encode_four(const float* from, float factor) {
#if defined(KERNPROOF_TRUNCATE)
  if constexpr (!std::is_same_v<Format, Int8>) {
    // Under float16's bias, a code is the top of a float16, subnormals included. Truncating first changes no rounding.
    const F32 scaled = splat(factor * (1.0f / (1 << (15 - Format::kBias))));
    auto codes = [&](const float* two) KERNPROOF_INLINE_LAMBDA {
      I16 halves = truncate_to_halves(load(two) * scaled, load(two + kLanes) * scaled);
      if constexpr (Format::kMantissaBits == 3) halves += halves & 0x3FFF;  // over the exponent's unused bit
      return I16(halves + 0x80) >> 8;
    };
    const I8 bytes = in_order(narrow(codes(from), codes(from + kTwo)));
    return Format::kNanCode == -0x80 ? bytes & (bytes != -0x80) : bytes;
  }
#endif
  auto code = [&](int v) KERNPROOF_INLINE_LAMBDA { return Format::encode_in_range(load(from + v * kLanes) * factor); };
  return pack_bytes(code(0), code(1), code(2), code(3));
}

// One for each thread.
class RowQuantizer {
 public:
  RowQuantizer(const Tensor& codes, const Tensor& scales, bool power_of_two)
      : codes_(codes), scales_(scales), power_of_two_(power_of_two), values_(width_), output_(width_, codes.stride(1)) {
    if (codes.dtype == DType::kInt8) {
      finish_ = &RowQuantizer::finish_as<Int8>;
    } else {
      with_fp8_format(codes.dtype, [&]<class Format> { finish_ = &RowQuantizer::finish_as<Format>; });
    }
  }

  // Where a row's values go. There is room for whole steps of in_twos.
  float* values() const { return values_.get(); }

  // Quantizes the values times `factor`, and meanwhile fetches `upcoming`, which has so many bytes for each of them.
  void finish(int64_t row, float factor, const void* upcoming, int bytes_each, bool streams) {
    (this->*finish_)(row, factor, static_cast<const char*>(upcoming), bytes_each, streams);
  }

 private:
  template <class Format>
  void finish_as(int64_t row, float factor, const char* upcoming, int bytes_each, bool streams) {
    const int64_t groups = scales_.size(1), size = groups ? width_ / groups : 0, stride = scales_.stride(1);
    const float* from = values_.get();
    int8_t* to = output_.writable(codes_.at<int8_t>(row));
    const Flow flow = {0, streams};
    for (int64_t first = 0; first < groups; first += kLanes) {
      const int count = std::min<int64_t>(kLanes, groups - first);
      const I32 amax = groups == 1 ? splat(amax_bits(from, size))
                                   : amax_bits_of_each<float>([&](int i) { return from + i * size; }, count, size);
      const F32 steps = dynamic_scales(I32(F32(amax) * factor), Format::kMax, power_of_two_);
      // Tiny, huge and non-finite values take the careful way.
      const F32 inverses = factor / steps;
      float* const stored = scales_.at<float>(row, first);
      for (int i = 0; i < count; ++i, from += size, to += size) {
        stored[i * stride] = steps[i];
        int64_t done = 0;
        if (const float inverse = inverses[i]; inverse > 0x1p-100f && inverse < 0x1p127f) [[likely]] {
          for (; done + 4 * kLanes <= size; done += 4 * kLanes, upcoming += 4 * kLanes * bytes_each) {
            prefetch_bytes(upcoming, 4 * kLanes * bytes_each);
            flow.put(to + done, encode_four<Format>(from + done, inverse));
          }
        }
        if (done < size) carefully<Format>(from + done, to + done, size - done, factor, steps[i]);
      }
    }
    output_.commit(codes_.at<int8_t>(row), width_);
  }

  template <class Format>
  __attribute__((noinline)) static void carefully(const float* from, int8_t* to, int64_t count, float factor,
                                                  float scale) {
    encode_run(from, to, count, {}, [&](F32 x) KERNPROOF_INLINE_LAMBDA { return Format::encode(x * factor / scale); });
  }

  const Tensor &codes_, &scales_;
  bool power_of_two_;
  int64_t width_ = codes_.size(1);
  Scratch values_;
  Staging<int8_t> output_;
  void (RowQuantizer::*finish_)(int64_t, float, const char*, int, bool);
};

}  // namespace kernproof
