// What the LoRA kernels share: the tokens of a batch, grouped by adapter.
#pragma once

#include <vector>

#include "tensor.h"
#include "vec/vec.h"

namespace kernproof::lora {

// A tile of this many tokens by four vectors keeps its sums and its factors in registers.
constexpr int kTileTokens = 3;

// Tokens of one adapter.
struct Run {
  int64_t adapter;
  const int64_t* tokens;
  int64_t count;
};

// The tokens that have an adapter, in runs of at most `longest`. An adapter's runs are of about equal length.
class Runs {
 public:
  Runs(const Tensor& ids, int64_t longest) {
    std::vector<std::pair<int64_t, int64_t>> sorted;
    sorted.reserve(ids.size(0));
    for (int64_t token = 0; token < ids.size(0); ++token) {
      if (const int64_t id = ids.index(token); id >= 0) sorted.emplace_back(id, token);
    }
    if (!std::is_sorted(sorted.begin(), sorted.end())) std::sort(sorted.begin(), sorted.end());
    tokens_.resize(sorted.size());
    for (size_t begin = 0, end = 0; begin < sorted.size(); begin = end) {
      for (; end < sorted.size() && sorted[end].first == sorted[begin].first; ++end) tokens_[end] = sorted[end].second;
      for (int64_t left = end - begin, parts = ceil_div(left, longest); parts > 0; --parts) {
        const int64_t count = ceil_div(left, parts);
        runs_.push_back({sorted[begin].first, &tokens_[end - left], count});
        left -= count;
      }
    }
  }

  int64_t size() const { return runs_.size(); }
  int64_t tokens() const { return tokens_.size(); }
  const Run& operator[](int64_t index) const { return runs_[index]; }

 private:
  std::vector<int64_t> tokens_;
  std::vector<Run> runs_;
};

// Calls body.operator()<count>() for a count from 1 to kTileTokens.
template <class Body>
KERNPROOF_INLINE void with_token_count(int64_t count, Body&& body) {
  if (count == 1) return body.template operator()<1>();
  if (count == 2) return body.template operator()<2>();
  body.template operator()<kTileTokens>();
}

// `count` elements of any stride as floats, and zeros up to the end of the last vector.
template <class T>
KERNPROOF_INLINE void widen(const T* from, int64_t stride, int64_t count, float* to) {
  int64_t done = 0;
  if (stride == 1) {
    for (; done + kLanes <= count; done += kLanes) store(to + done, load(from + done));
  }
  for (; done < count; done += kLanes) {
    T gathered[kLanes] = {};
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - done); ++i) gathered[i] = from[(done + i) * stride];
    store(to + done, load(gathered));
  }
}

}  // namespace kernproof::lora
