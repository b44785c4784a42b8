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
      if (begin(chunk) + kChunk <= width) {
        for (const T* at = row + begin(chunk); at < row + begin(chunk + 1); at += 4 * kLanes) {
          const F32 a = load(at), b = load(at + kLanes), c = load(at + 2 * kLanes), d = load(at + 3 * kLanes);
          highest = max(max(max(a, b), max(c, d)), highest);
          has_nan |= ((a != a) | (b != b)) | ((c != c) | (d != d));
        }
      } else {
        for_each_vector(row, begin(chunk), width, -kInfinity, [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA {
          highest = max(x, highest);
          has_nan |= x != x;
        });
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

// The sum of exp(exponent(x)) over at most a chunk, in at most 17 float32 additions per term.
template <class T, class Exponent>
KERNPROOF_INLINE float chunk_mass(const T* run, int64_t count, Exponent&& exponent) {
  F32 sum{};
  int64_t i = 0;
#pragma GCC unroll 1
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    F32 x[4];
    for (int j = 0; j < 4; ++j) x[j] = exponent(load(run + i + j * kLanes));
    exp_without_overflow(x);
    sum += (x[0] + x[1]) + (x[2] + x[3]);
  }
  for_each_vector(run, i, count, -kInfinity,
                  [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA { sum += exp_without_overflow(exponent(x)); });
  return reduce_add(sum);
}

// The same over any run. Chunks are added in float64.
template <class T, class Exponent>
KERNPROOF_INLINE double mass(const T* run, int64_t count, Exponent&& exponent) {
  double total = 0;
  int64_t begin = 0;
  for (; begin + kChunk <= count; begin += kChunk) total += chunk_mass(run + begin, kChunk, exponent);
  return total + chunk_mass(run + begin, count - begin, exponent);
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
    I32 tied{};
    for_each_vector(row, begin, end, kNan, [&](F32 x, int64_t i) KERNPROOF_INLINE_LAMBDA {
      const F32 kept = x >= cut.value ? x : splat(-kInfinity);
      i + kLanes <= end ? store(row + i, kept) : store(row + i, kept, end - i);
      tied -= x == cut.value;
    });
    // The chunk's last ties go, if it has more than are left.
    cut.ties -= reduce_add(tied);
    for (int64_t i = end - 1; cut.ties < 0; --i)
      if (read_logit(row + i) == cut.value) row[i] = dropped, ++cut.ties;
  }
}

}  // namespace kernproof
