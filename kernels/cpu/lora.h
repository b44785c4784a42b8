// What the LoRA kernels share: the tokens of a batch, grouped by adapter.
#pragma once

#include <vector>

#include "parallel.h"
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

// As parallel_for, but a thread takes a few items at a time, since runs differ in length.
template <class Body>
void in_pieces(int64_t count, int64_t elements_each, Body&& body) {
  share_out(count, elements_each, [&](Work work) {
    const int64_t step = std::clamp<int64_t>(8 * kElementsPerThread / elements_each, 1, ceil_div(work.longest, 4));
    while (work.take(work.is_shared() ? step : count)) body(work.begin, work.end);
  });
}

// One of the two vectors that 2 * kLanes elements make. For bfloat16 they are the even and the odd elements, which
// need no shuffle, and otherwise the first and the second half.
template <int Second, class T>
KERNPROOF_INLINE F32 load_half(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return F32(Second ? read_unaligned<U32>(from) & 0xFFFF0000 : read_unaligned<U32>(from) << 16);
  } else {
    return load(from + Second * kLanes);
  }
}

// Calls body.operator()<count>() for a count from 1 to kTileTokens.
template <class Body>
KERNPROOF_INLINE void with_token_count(int64_t count, Body&& body) {
  if (count == 1) return body.template operator()<1>();
  if (count == 2) return body.template operator()<2>();
  body.template operator()<kTileTokens>();
}

}  // namespace kernproof::lora
