// Finds the top of a row, by count or by mass, in linear time and without sorting.
#pragma once

#include "logits_row.h"

namespace kernproof {

// Copies the values that are at least `lowest`. `to` may be `from`.
template <class T>
KERNPROOF_INLINE int64_t copy_from(float lowest, const T* from, int64_t count, float* to) {
  int64_t kept = 0;
  for_each_vector(from, 0, count, kNan,
                  [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA { kept += compress(to + kept, x, x >= lowest); });
  return kept;
}

// Quickselect: the fewest largest values that together weigh `need` > 0, or all of them. weigh(run, count) weighs a
// run. `values` is not empty; it may be `lower`. Values equal to a pivot leave together, so ties make it quicker.
template <class Weigh>
Cut select(const float* values, int64_t count, float* lower, float* upper, double need, Weigh weigh) {
  uint64_t state = 0;
  const auto any_value = [&] {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return values[(state >> 20) % count];
  };
  for (;;) {
    const float a = any_value(), b = any_value(), c = any_value();
    const float pivot = max(min(a, b), min(max(a, b), c));
    // Either side may be where the values are, since writing never gets ahead of reading.
    int64_t below = 0, above = 0;
    for_each_vector(values, 0, count, kNan, [&](F32 x, int64_t) KERNPROOF_INLINE_LAMBDA {
      below += compress(lower + below, x, x < pivot);
      above += compress(upper + above, x, x > pivot);
    });
    const double weight_above = weigh(upper, above);
    if (weight_above >= need) {
      values = upper, count = above;
      continue;
    }
    const int64_t ties = count - below - above;
    const double each = weigh(&pivot, 1);
    need -= weight_above;
    if (need <= ties * each) return {pivot, std::clamp(int64_t(std::ceil(need / each)), int64_t(1), ties)};
    if (below == 0) return {pivot};
    values = lower, count = below, need -= ties * each;
  }
}

// One thread's scratch for selections from rows of one width. Only as much is touched as a row has candidates.
class Selector {
 public:
  explicit Selector(int64_t width)
      : memory_(std::make_unique_for_overwrite<float[]>(3 * (width + kLanes))),
        candidates_(memory_.get()),
        lower_(candidates_ + width + kLanes),
        upper_(lower_ + width + kLanes) {}

  // Exactly k tokens, for k from 1 to the width. The candidates then include them and all that are tied with them.
  template <class T>
  Cut top_k(const T* row, const Summary& summary, int64_t k) {
    // k chunks have a maximum this large, so the k-th token is no smaller.
    gather(row, summary, k <= summary.chunks ? kth_largest(summary.maxima.get(), summary.chunks, k).value : -kInfinity);
    return kth_largest(candidates_, count_, k);
  }

  // Top-p of the tokens from `lowest` up, right after `top_k` has found it.
  Cut top_p_of_top_k(float top, float lowest, float p) {
    count_ = copy_from(lowest, candidates_, count_, candidates_);
    return reach(top, p * mass_below(top, candidates_, count_));
  }

  template <class T>
  Cut top_p(const T* row, const Summary& summary, float p) {
    const double total = mass_below(summary.top, row, summary.width);
    // The tokens below this weigh less than 1 - p together, however many they are.
    gather(row, summary, float(summary.top + std::log((1.0 - max(p, 0.0f)) * total / summary.width) - 0x1p-10));
    return reach(summary.top, p * total);
  }

 private:
  template <class T>
  void gather(const T* row, const Summary& summary, float lowest) {
    int64_t count = 0;
    for (int64_t chunk = 0; chunk < summary.chunks; ++chunk) {
      if (summary.maxima[chunk] < lowest) continue;
      count +=
          copy_from(lowest, row + summary.begin(chunk), summary.end(chunk) - summary.begin(chunk), candidates_ + count);
    }
    count_ = count;
  }

  template <class T>
  [[gnu::noinline]] static double mass_below(float top, const T* run, int64_t count) {
    return mass(run, count, [top](F32 x) KERNPROOF_INLINE_LAMBDA { return x - top; });
  }

  Cut kth_largest(const float* values, int64_t count, int64_t k) {
    return select(values, count, lower_, upper_, double(k), [](const float*, int64_t some) { return double(some); });
  }

  // The best token weighs 1, so asking for at least that keeps one.
  Cut reach(float top, double need) {
    return select(candidates_, count_, candidates_, upper_, max(need, 1.0),
                  [top](const float* run, int64_t some) { return mass_below(top, run, some); });
  }

  std::unique_ptr<float[]> memory_;
  float *candidates_, *lower_, *upper_;
  int64_t count_ = 0;
};

}  // namespace kernproof
