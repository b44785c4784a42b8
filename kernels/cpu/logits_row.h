// Passes over one contiguous row of logits.
#pragma once

#include <cmath>
#include <limits>
#include <memory>

#include "tensor.h"
#include "vec/exp.h"

namespace kernproof {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Rows are summarised by the maximum of each chunk, so that later passes can skip most chunks.
constexpr int64_t kChunk = 128;

KERNPROOF_INLINE I32 lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

template <class T>
KERNPROOF_INLINE float read_logit(const T* at) {
  if constexpr (std::is_same_v<T, float>)
    return *at;
  else
    return to_float(*at);
}

// Calls body(x, position) for each vector of row[begin, end). Lanes past the end hold `padding`.
template <class T, class Body>
KERNPROOF_INLINE void for_each_vector(const T* row, int64_t begin, int64_t end, float padding, Body&& body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(load(row + i), i);
  if (i < end) body(lane_numbers() < int32_t(end - i) ? load(row + i, end - i) : splat(padding), i);
}

// The maxima of a row's chunks. One per thread.
class Summary {
 public:
  explicit Summary(int64_t width)
      : width(width), chunks(ceil_div(width, kChunk)), maxima(std::make_unique_for_overwrite<float[]>(chunks)) {}

  // Returns whether the row has a softmax: no NaN, no +inf, and something above -inf.
  template <class T>
  bool read(const T* row) {
    I32 has_nan{};
    float best = -kInfinity;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      F32 highest = splat(-kInfinity);
      const auto take = [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA {
        highest = max(x, highest);
        has_nan |= x != x;
      };
      if (begin(chunk) + kChunk <= width) {
        for_each_vector(row + begin(chunk), 0, kChunk, 0, take);
      } else {
        for_each_vector(row, begin(chunk), width, -kInfinity, take);
      }
      best = max(maxima[chunk] = reduce_max(highest), best);
    }
    top = best;
    return !lane_bits(has_nan) && std::isfinite(top);
  }

  int64_t begin(int64_t chunk) const { return chunk * kChunk; }
  int64_t end(int64_t chunk) const { return std::min(begin(chunk + 1), width); }

  const int64_t width, chunks;
  const std::unique_ptr<float[]> maxima;
  float top = 0;
};

// The sum of weight(x) over a run. Each chunk is added in float32 and the chunks in float64, so no term goes through
// more than 34 float32 additions.
template <class T, class Weight>
KERNPROOF_INLINE double sum_over(const T* run, int64_t count, Weight&& weight) {
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += kChunk) {
    F32 sum{};
    for_each_vector(run, begin, std::min(begin + kChunk, count), -kInfinity,
                    [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA { sum += weight(x); });
    total += reduce_add(sum);
  }
  return total;
}

// Where a selection ends: all values above `value` are in it, and the first `ties` of those equal to it.
struct Cut {
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  float value;
  int64_t ties = kAll;
};

// Sets what is outside the cut to -inf.
template <class T>
void drop_outside(T* row, const Summary& summary, Cut cut) {
  const T dropped = from_float<T>(-kInfinity);
  for (int64_t chunk = 0; chunk < summary.chunks; ++chunk) {
    const int64_t begin = summary.begin(chunk), end = summary.end(chunk);
    if (summary.maxima[chunk] < cut.value || (summary.maxima[chunk] == cut.value && cut.ties == 0)) {
      std::fill(row + begin, row + end, dropped);
      continue;
    }
    for_each_vector(row, begin, end, kNan, [&](F32 x, int64_t i) KERNPROOF_INLINE_LAMBDA {
      const F32 kept = x >= cut.value ? x : splat(-kInfinity);
      i + kLanes <= end ? store(row + i, kept) : store(row + i, kept, end - i);
      if (cut.ties == Cut::kAll) return;
      for (uint32_t tied = lane_bits(x == cut.value); tied; tied &= tied - 1) {
        if (cut.ties > 0) {
          --cut.ties;
        } else {
          row[i + std::countr_zero(tied)] = dropped;
        }
      }
    });
  }
}

}  // namespace kernproof
