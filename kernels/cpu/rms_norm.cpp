// rms_norm, fused_add_rms_norm and rms_norm_quant. A row is read from memory once, and the next is fetched meanwhile.
#include <functional>

#include "export.h"
#include "parallel.h"
#include "row_quantizer.h"

namespace kernproof {
namespace {

// weight + offset, as read_two<Paired> would give it.
template <bool Paired>
Scratch factors_of(const Tensor& weight, float offset) {
  const int64_t width = weight.size(0);
  Scratch factors(width);
  with_float_type(weight.dtype, [&]<class W> {
    Staging<W> staging(width, weight.stride(0));
    const W* const from = staging.read(weight.at<W>(), width);
    float* const to = factors.get();
    in_twos(width, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
      auto [first, second] = read_two<Paired>(from + i, count);
      if constexpr (std::is_same_v<W, float>) first = with_plain_nan(first), second = with_plain_nan(second);
      store(to + i, first + offset), store(to + i + kLanes, second + offset);
    });
  });
  return factors;
}

// Four sums take turns, so that none waits for itself.
struct Squares {
  F32 sums[4] = {};

  KERNPROOF_INLINE void add(Pairs two) {
    const F32 first = multiply_add(two.first, two.first, sums[0]),
              second = multiply_add(two.second, two.second, sums[1]);
    sums[0] = sums[2], sums[1] = sums[3], sums[2] = first, sums[3] = second;
  }

  KERNPROOF_INLINE F32 total() const { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }

  KERNPROOF_INLINE float inverse_rms(int64_t count, float eps) const {
    return 1.0f / std::sqrt(reduce_add(total()) / float(count) + eps);
  }
};

// residual += x. Returns the sums as they are stored, in the order that T prefers.
template <class T>
KERNPROOF_INLINE Pairs add_two(T* residual, const T* x, Whole) {
  constexpr bool kPaired = kPrefersPairs<T>;
  const Pairs a = read_two<kPaired>(residual), b = read_two<kPaired>(x);
  if constexpr (kPaired) {
    store_pairs(residual, {a.first + b.first, a.second + b.second});
  } else {
    store_two(residual, a.first + b.first, a.second + b.second);
  }
  return read_two<kPaired>(residual);
}
template <class T>
KERNPROOF_INLINE Pairs add_two(T* residual, const T* x, int64_t count) {
  T sums[kTwo] = {}, terms[kTwo] = {};
  std::memcpy(sums, residual, count * sizeof(T)), std::memcpy(terms, x, count * sizeof(T));
  const Pairs stored = add_two(sums, terms, Whole());
  std::memcpy(residual, sums, count * sizeof(T));
  return stored;
}

template <class T>
KERNPROOF_INLINE void scale_run(const T* from, T* to, const float* factors, int64_t size, float inverse, Flow flow) {
  constexpr bool kPaired = kPrefersPairs<T>;
  in_twos(size, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
    flow.fetch(from + i, kTwo * sizeof(T));
    const Pairs x = read_two<kPaired>(from + i, count), w = read_two<false>(factors + i);
    write_two<kPaired>(to + i, {x.first * inverse * w.first, x.second * inverse * w.second}, count, flow);
  });
}

// The bytes from a row to the one that is worth fetching now.
int64_t rows_ahead(const Tensor& x) { return x.stride(0) * x.itemsize * std::max<int64_t>(1, 2048 / x.size(1)); }

// Makes a row contiguous for changing it in place.
template <class T>
T* staged(Staging<T>& staging, T* row, int64_t width) {
  staging.read(row, width);
  return staging.writable(row);
}

void rms_norm(Tensor x, Tensor weight, float eps, float weight_offset, std::optional<int64_t>, Tensor y) {
  const int64_t width = x.size(1), size = weight.size(0);
  if (x.size(0) == 0 || width == 0) return;
  with_float_type(x.dtype, [&]<class T> {
    const Flow flow = {rows_ahead(x), is_worth_streaming(x, y)};
    parallel_for(x.size(0), width, [&](int64_t begin, int64_t end) {
      const Scratch factors = factors_of<kPrefersPairs<T>>(weight, weight_offset);
      Staging<T> input(width, x.stride(1)), output(width, y.stride(1));
      for (int64_t row = begin; row < end; ++row) {
        const T* const from = input.read(x.at<T>(row), width);
        T* const to = output.writable(y.at<T>(row));
        // Each lane takes a head, so that short ones share their folding, root and divisions.
        for (int64_t first = 0; first < width; first += kLanes * size) {
          F32 totals[kLanes] = {};
          int heads = 0;
          for (int64_t start = first; heads < kLanes && start < width; start += size) {
            Squares squares;
            in_twos(size, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
              squares.add(read_two<kPrefersPairs<T>>(from + start + i, count));
            });
            totals[heads++] = squares.total();
          }
          float inverses[kLanes];
          store(inverses, reduce_each(totals, std::plus<F32>()) / float(size) + eps);
          for (float& each : inverses) each = 1.0f / std::sqrt(each);
          for (int64_t head = 0, start = first; head < heads; ++head, start += size)
            scale_run(from + start, to + start, factors.get(), size, inverses[head], flow);
        }
        output.commit(y.at<T>(row), width);
      }
    });
  });
}

void fused_add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, float weight_offset) {
  const int64_t width = x.size(1);
  if (x.size(0) == 0 || width == 0) return;
  with_float_type(x.dtype, [&]<class T> {
    parallel_for(x.size(0), width, [&](int64_t begin, int64_t end) {
      const Scratch factors = factors_of<kPrefersPairs<T>>(weight, weight_offset);
      const Flow of_x = {rows_ahead(x)}, of_residual = {rows_ahead(residual)};
      Staging<T> x_staging(width, x.stride(1)), residual_staging(width, residual.stride(1));
      for (int64_t row = begin; row < end; ++row) {
        T* const terms = staged(x_staging, x.at<T>(row), width);
        T* const sums = staged(residual_staging, residual.at<T>(row), width);
        Squares squares;
        in_twos(width, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
          of_x.fetch(terms + i, kTwo * sizeof(T));
          squares.add(add_two(sums + i, terms + i, count));
        });
        scale_run(sums, terms, factors.get(), width, squares.inverse_rms(width, eps), of_residual);
        x_staging.commit(x.at<T>(row), width), residual_staging.commit(residual.at<T>(row), width);
      }
    });
  });
}

// Computing x * weight again is faster than keeping it, since the floats would not fit the first-level cache.
template <class T>
struct Weighted {
  const T* x;
  const float* factors;

  KERNPROOF_INLINE F32 at(int64_t i) const { return load(x + i) * load(factors + i); }
  KERNPROOF_INLINE F32 at(int64_t i, int64_t count) const { return load(x + i, count) * load(factors + i, count); }
};

// 1 / rms goes into the scale. Each of the two passes over a row fetches a part of the next.
void rms_norm_quant(Tensor x, Tensor weight, float eps, float weight_offset, std::optional<Tensor> residual, DType,
                    std::optional<int64_t>, bool power_of_two, Tensor codes, Tensor scales) {
  const int64_t width = x.size(1);
  const bool streams = is_worth_streaming(x, codes);
  with_float_type(x.dtype, [&]<class T> {
    parallel_for(x.size(0), width, [&](int64_t begin, int64_t end) {
      const Scratch scratch = factors_of<false>(weight, weight_offset);
      const float* const factors = scratch.get();
      RowQuantizer<Weighted<T>> quantizer(codes, scales, power_of_two, streams);
      Staging<T> input(width, x.stride(1)), residual_staging(width, residual ? residual->stride(1) : 1);
      for (int64_t row = begin; row < end; ++row) {
        const T* from = input.read(x.at<T>(row), width);
        if (residual) {
          T* const sums = staged(residual_staging, residual->at<T>(row), width);
          in_twos(width, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA { add_two(sums + i, from + i, count); });
          residual_staging.commit(residual->at<T>(row), width);
          from = sums;
        }
        constexpr int64_t kEarly = sizeof(T) - 1;  // bytes of each element
        const char* const upcoming = reinterpret_cast<const char*>(x.at<T>(std::min(row + 1, end - 1)));
        Squares squares;
        I32 top = {};
        auto measure = [&](auto finds_amax) KERNPROOF_INLINE_LAMBDA {
          in_twos(width, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
            prefetch_bytes(upcoming, kTwo * kEarly, i * kEarly);
            const Pairs two = read_two < !finds_amax && kPrefersPairs < T >> (from + i, count);
            squares.add(two);
            if constexpr (finds_amax) {
              const Pairs w = read_two<false>(factors + i, count);
              top = max(top, max(magnitude_bits(two.first * w.first), magnitude_bits(two.second * w.second)));
            }
          });
        };
        quantizer.has_one_scale() ? measure(std::true_type()) : measure(std::false_type());
        const float inverse = width ? squares.inverse_rms(width, eps) : 1.0f;
        quantizer.finish(row, {from, factors}, reduce_max(top), inverse, upcoming + width * kEarly);
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(rms_norm)
KERNPROOF_EXPORT(fused_add_rms_norm)
KERNPROOF_EXPORT(rms_norm_quant)

}  // namespace kernproof
