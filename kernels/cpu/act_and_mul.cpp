// act_and_mul and act_and_mul_quant.
#include "activations.h"
#include "export.h"
#include "parallel.h"
#include "row_quantizer.h"

namespace kernproof {
namespace {

constexpr int64_t kStep = 2 * kTwo;
constexpr int64_t kAhead = 2048;  // bytes

// A row's gate and up, each contiguous. One for each thread.
template <class T>
class Halves {
 public:
  Halves(const Tensor& x, bool interleaved)
      : x_(x), step_(x.stride(1) * (1 + interleaved)), up_(x.stride(1) * (interleaved ? 1 : width_)) {
    if (step_ != 1) copy_ = std::make_unique_for_overwrite<T[]>(2 * width_);
  }

  std::pair<const T*, const T*> of(int64_t row) {
    const T* const from = x_.at<T>(row);
    if (!copy_) return {from, from + up_};
    T *const gate = copy_.get(), *const up = gate + width_;
    int64_t i = 0;
    using Bits = std::conditional_t<sizeof(T) == 2, U16, U32>;
    for (constexpr int64_t kEach = sizeof(Bits) / sizeof(T); step_ == 2 && up_ == 1 && i + kEach <= width_;
         i += kEach) {
      prefetch_bytes(from + 2 * i, 2 * sizeof(Bits), kAhead);
      const Bits a = read_unaligned<Bits>(from + 2 * i), b = read_unaligned<Bits>(from + 2 * i + kEach);
      write_unaligned(gate + i, shuffle<[](int lane) { return 2 * lane; }>(a, b));
      write_unaligned(up + i, shuffle<[](int lane) { return 2 * lane + 1; }>(a, b));
    }
    for (; i < width_; ++i) gate[i] = from[i * step_], up[i] = from[i * step_ + up_];
    return {gate, up};
  }

 private:
  const Tensor& x_;
  int64_t width_ = x_.size(1) / 2, step_, up_;
  std::unique_ptr<T[]> copy_;
};

// Calls emit(start, two vectors of results, count) along a row. A limit below zero is none.
template <class Activation, bool Paired, class T, class Emit>
KERNPROOF_INLINE void gate_row(const T* gate, const T* up, int64_t width, float limit, int64_t ahead, Emit&& emit) {
  constexpr bool kIsOai = std::is_same_v<Activation, SwigluOai>;
  auto compute = [&](const T* gates, const T* ups, F32(&y)[4]) KERNPROOF_INLINE_LAMBDA {
    const Pairs a = read_two<Paired>(gates), b = read_two<Paired>(gates + kTwo);
    y[0] = a.first, y[1] = a.second, y[2] = b.first, y[3] = b.second;
    if (limit >= 0) unrolled<4>([&](auto v) KERNPROOF_INLINE_LAMBDA { y[v] = min(splat(limit), y[v]); });
    Activation::apply(y);
    const Pairs c = read_two<Paired>(ups), d = read_two<Paired>(ups + kTwo);
    F32 u[4] = {c.first, c.second, d.first, d.second};
    if (limit >= 0)
      unrolled<4>([&](auto v) KERNPROOF_INLINE_LAMBDA { u[v] = max(splat(-limit), min(splat(limit), u[v])); });
    unrolled<4>([&](auto v) KERNPROOF_INLINE_LAMBDA { y[v] *= kIsOai ? u[v] + 1.0f : u[v]; });
  };
  F32 y[4];
  int64_t i = 0;
  for (; i + kStep <= width; i += kStep) {
    // Past the end of its half, each goes on in the next row.
    const int64_t distance = (width - i) * int64_t(sizeof(T)) > kAhead ? kAhead : kAhead + ahead;
    prefetch_bytes(gate + i, kStep * sizeof(T), distance), prefetch_bytes(up + i, kStep * sizeof(T), distance);
    compute(gate + i, up + i, y);
    emit(i, Pairs{y[0], y[1]}, Whole()), emit(i + kTwo, Pairs{y[2], y[3]}, Whole());
  }
  if (const int64_t rest = width - i; rest) {
    T gates[kStep] = {}, ups[kStep] = {};
    std::memcpy(gates, gate + i, rest * sizeof(T)), std::memcpy(ups, up + i, rest * sizeof(T));
    compute(gates, ups, y);
    emit(i, Pairs{y[0], y[1]}, std::min(rest, kTwo));
    if (rest > kTwo) emit(i + kTwo, Pairs{y[2], y[3]}, rest - kTwo);
  }
}

// Calls body.operator()<T, Activation>(begin, end, limit, bytes from the end of a half to the next row's).
template <class Body>
void share_rows(const Tensor& x, std::string_view activation, std::optional<float> limit, Body&& body) {
  const int64_t ahead = (x.stride(0) - x.size(1) / 2) * x.itemsize;
  with_float_type(x.dtype, [&]<class T> {
    with_activation(activation, [&]<class Activation> {
      const float clamp = limit.value_or(std::is_same_v<Activation, SwigluOai> ? 7.0f : -1.0f);
      parallel_for(x.size(0), x.size(1), [&](int64_t begin, int64_t end) {
        body.template operator()<T, Activation>(begin, end, clamp, ahead);
      });
    });
  });
}

void act_and_mul(Tensor x, std::string_view activation, std::optional<float> limit, bool interleaved, Tensor y) {
  const int64_t width = y.size(1);
  if (width == 0) return;
  const bool streams = is_worth_streaming(x, y);
  share_rows(x, activation, limit,
             [&]<class T, class Activation>(int64_t begin, int64_t end, float clamp, int64_t ahead) {
               Halves<T> halves(x, interleaved);
               Staging<T> output(width, y.stride(1));
               const Flow flow = {0, streams};
               for (int64_t row = begin; row < end; ++row) {
                 const auto [gate, up] = halves.of(row);
                 T* const to = output.writable(y.at<T>(row));
                 gate_row<Activation, kPrefersPairs<T>>(gate, up, width, clamp, ahead,
                                                        [&](int64_t i, Pairs two, auto count) KERNPROOF_INLINE_LAMBDA {
                                                          write_two<kPrefersPairs<T>>(to + i, two, count, flow);
                                                        });
                 output.commit(y.at<T>(row), width);
               }
             });
}

struct Kept {
  const float* values;

  KERNPROOF_INLINE F32 at(int64_t i) const { return load(values + i); }
  KERNPROOF_INLINE F32 at(int64_t i, int64_t count) const { return load(values + i, count); }
};

void act_and_mul_quant(Tensor x, std::string_view activation, std::optional<float> limit, bool interleaved, DType,
                       std::optional<int64_t>, bool power_of_two, Tensor codes, Tensor scales) {
  const bool streams = is_worth_streaming(x, codes);
  share_rows(x, activation, limit,
             [&]<class T, class Activation>(int64_t begin, int64_t end, float clamp, int64_t ahead) {
               Halves<T> halves(x, interleaved);
               RowQuantizer<Kept> quantizer(codes, scales, power_of_two, streams);
               const Scratch scratch(codes.size(1));
               float* const kept = scratch.get();
               for (int64_t row = begin; row < end; ++row) {
                 const auto [gate, up] = halves.of(row);
                 I32 top = {};
                 gate_row<Activation, false>(
                     gate, up, codes.size(1), clamp, ahead, [&](int64_t i, Pairs two, auto) KERNPROOF_INLINE_LAMBDA {
                       store_two(kept + i, two.first, two.second);
                       top = max(top, max(magnitude_bits(two.first), magnitude_bits(two.second)));
                     });
                 quantizer.finish(row, {kept}, reduce_max(top), 1.0f, x.at<T>(std::min(row + 1, end - 1)));
               }
             });
}

}  // namespace

KERNPROOF_EXPORT(act_and_mul)
KERNPROOF_EXPORT(act_and_mul_quant)

}  // namespace kernproof
