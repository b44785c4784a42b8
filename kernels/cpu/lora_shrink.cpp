// lora_shrink. A result is summed in one order whatever its tile, so it does not depend on the batch or the threads.
#include "export.h"
#include "lora.h"
#include "parallel.h"

namespace kernproof {
namespace {

using lora::kTileTokens;

constexpr int kTileRanks = 4;
constexpr int64_t kItemRanks = 64;
// The tile's tokens are widened once for all ranks, in pieces that stay in the first-level cache.
constexpr int64_t kPiece = 1024;
using Widened = float[kTileTokens][kPiece + 16];

// Adds the products of the tokens with four rows of A, over `count` columns, to four sums of each token.
template <int Tokens, class T>
void add_tile(const Widened& x, const T* const (&a)[kTileRanks], int64_t count, float* sums) {
  F32 lanes[Tokens][kTileRanks] = {};
  const auto step = [&](int64_t column, auto read) KERNPROOF_INLINE_LAMBDA {
    F32 inputs[Tokens];
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) inputs[t] = load(x[t] + column);
#pragma GCC unroll 4
    for (int r = 0; r < kTileRanks; ++r) {
      const F32 weights = read(a[r] + column);
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) lanes[t][r] = multiply_add(inputs[t], weights, lanes[t][r]);
    }
  };
  const int64_t whole = count / kLanes * kLanes;
  if (whole < count) step(whole, [&](const T* from) KERNPROOF_INLINE_LAMBDA { return load(from, count - whole); });
  for (int64_t column = 0; column < whole; column += kLanes) {
    step(column, [](const T* from) KERNPROOF_INLINE_LAMBDA { return load(from); });
  }
#pragma GCC unroll 4
  for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRanks; ++r) sums[t * kItemRanks + r] += reduce_add(lanes[t][r]);
  }
}

// sums[t * kItemRanks + r] is the product of the run's token t with row `first + r` of its adapter.
template <class T>
void sum_run(const Tensor& x, const Tensor& a, const lora::Run& run, int64_t first, int64_t ranks, float* sums) {
  alignas(64) Widened widened;
  T gathered[kTileRanks][kPiece];
  for (int64_t start = 0; start < x.size(1); start += kPiece) {
    const int64_t count = std::min(kPiece, x.size(1) - start);
    for (int64_t t = 0; t < run.count; ++t) lora::widen(x.at<T>(run.tokens[t], start), x.stride(1), count, widened[t]);
    for (int64_t rank = 0; rank < ranks; rank += kTileRanks) {
      const T* rows[kTileRanks];
      for (int r = 0; r < kTileRanks; ++r) {
        // Past the last row it is that row again, whose extra sums nobody reads.
        rows[r] = a.at<T>(run.adapter, first + std::min(rank + r, ranks - 1), start);
        if (a.stride(2) == 1) continue;
        for (int64_t i = 0; i < count; ++i) gathered[r][i] = rows[r][i * a.stride(2)];
        rows[r] = gathered[r];
      }
      lora::with_token_count(run.count, [&]<int Tokens>() { add_tile<Tokens>(widened, rows, count, sums + rank); });
    }
  }
}

void lora_shrink(Tensor x, Tensor a, Tensor ids, float scale, std::optional<int64_t> slices, Tensor h) {
  const int64_t rows = a.size(1), rank = rows / slices.value_or(1);
  if (rows == 0) return;
  const auto result = [&](int64_t token, int64_t row) -> float& {
    return slices ? *h.at<float>(row / rank, token, row % rank) : *h.at<float>(token, row);
  };
  for (int64_t token = 0; token < x.size(0); ++token) {
    if (ids.index(token) >= 0) continue;
    for (int64_t row = 0; row < rows; ++row) result(token, row) = 0;
  }

  const lora::Runs runs(ids, kTileTokens);
  const int64_t parts = ceil_div(rows, kItemRanks);
  auto* sum = sum_run<float>;
  with_float_type(x.dtype, [&]<class T>() { sum = sum_run<T>; });
  parallel_for(runs.size() * parts, x.size(1) * std::min(rows, kItemRanks) / 4 + 64, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const lora::Run& run = runs[item / parts];
      const int64_t first = item % parts * kItemRanks, ranks = std::min(kItemRanks, rows - first);
      float sums[kTileTokens * kItemRanks] = {};
      sum(x, a, run, first, ranks, sums);
      for (int64_t t = 0; t < run.count; ++t) {
        for (int64_t r = 0; r < ranks; ++r) result(run.tokens[t], first + r) = scale * sums[t * kItemRanks + r];
      }
    }
  });
}

}  // namespace

KERNPROOF_EXPORT(lora_shrink)

}  // namespace kernproof
