// lora_shrink. A result is summed in one order whatever its tile, so it does not depend on the batch or the threads.
#include "bfloat16_dot.h"
#include "export.h"
#include "gemm/few_rows.h"
#include "lora.h"

namespace kernproof {
namespace {

using lora::kTileTokens;

constexpr int kTileRanks = 4;
constexpr int64_t kItemRanks = 64;
// The tile's tokens are widened once for all ranks, in pieces that stay in the first-level cache.
constexpr int64_t kPiece = 1024;
constexpr int64_t kPair = 2 * kLanes;
using Widened = float[kTileTokens][kPiece + 16];

// The run itself where that will do, or else a copy that is dense and has zeros up to a whole pair of vectors.
template <class T>
KERNPROOF_INLINE const T* dense(const T* run, int64_t stride, int64_t count, T* copy) {
  if (stride == 1 && count % kPair == 0) return run;
  std::fill_n(copy + (count - 1) / kPair * kPair, kPair, T{});
  for (int64_t i = 0; i < count; ++i) copy[i] = run[i * stride];
  return copy;
}

// Adds the products of the tokens with four rows of A, over `count` columns, to four sums of each token.
// Meanwhile it fetches a piece of x that will be widened next, which would otherwise stall on memory.
template <int Tokens, class T>
void add_tile(const Widened& x, const T* const (&a)[kTileRanks], int64_t count, const T* ahead, float* sums) {
  F32 lanes[Tokens][kTileRanks] = {};
  const auto step = [&]<int Second>(int64_t column) KERNPROOF_INLINE_LAMBDA {
    F32 inputs[Tokens];
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) inputs[t] = load(x[t] + column + Second * kLanes);
#pragma GCC unroll 4
    for (int r = 0; r < kTileRanks; ++r) {
      const F32 weights = lora::load_half<Second>(a[r] + column);
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) lanes[t][r] = multiply_add(inputs[t], weights, lanes[t][r]);
    }
  };
  for (int64_t column = 0; column < count; column += kPair) {
    __builtin_prefetch(ahead + column, 0, 2);
    step.template operator()<0>(column);
    asm volatile("" ::: "memory");  // there are no registers to keep A in until the second half
    step.template operator()<1>(column);
  }
#pragma GCC unroll 4
  for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRanks; ++r) sums[t * kItemRanks + r] += reduce_add(lanes[t][r]);
  }
}

// sums[t * kItemRanks + r] is the product of the run's token t with row `first + r` of its adapter.
template <class T>
void sum_run(const Tensor& x, const Tensor& a, const lora::Run& run, const lora::Run& next, int64_t first,
             int64_t ranks, float* sums) {
  alignas(64) Widened widened;
  T copies[kTileRanks][kPiece];
  for (int64_t start = 0, count; start < x.size(1); start += count) {
    const int64_t left = x.size(1) - start;
    count = left < kPair ? left : std::min(kPiece, left / kPair * kPair);
    for (int64_t t = 0; t < run.count; ++t) {
      const T* from = dense(x.at<T>(run.tokens[t], start), x.stride(1), count, copies[0]);
      float* to = widened[t];
#pragma GCC unroll 2
      for (const T* end = from + count; from < end; from += kPair, to += kPair) {
        const F32 second = lora::load_half<1>(from);
        store(to, lora::load_half<0>(from));
        store(to + kLanes, second);
      }
    }
    const bool is_last = left - count < kPair;
    const lora::Run& coming = is_last ? next : run;
    for (int64_t rank = 0; rank < ranks; rank += kTileRanks) {
      const int64_t token = coming.tokens[std::min(rank / kTileRanks, coming.count - 1)];
      const T *ahead = x.at<T>(token, is_last ? 0 : start + count), *rows[kTileRanks];
      for (int r = 0; r < kTileRanks; ++r) {
        // Past the last row it is that row again, whose extra sums nobody reads.
        const T* row = a.at<T>(run.adapter, first + std::min(rank + r, ranks - 1), start);
        rows[r] = dense(row, a.stride(2), count, copies[r]);
      }
      lora::with_token_count(run.count,
                             [&]<int Tokens>() { add_tile<Tokens>(widened, rows, count, ahead, sums + rank); });
    }
  }
}

#if defined(KERNPROOF_BFLOAT16_DOT)
constexpr int kPairedTokens = 6;

bool can_pair(const Tensor& x, const Tensor& a) {
  return has_bfloat16_dot() && x.dtype == DType::kBFloat16 && x.size(1) % kPair == 0 && x.stride(1) == 1 &&
         a.stride(2) == 1 && a.stride(1) % 2 == 0;
}

// The same sums by the bfloat16 dot product, but for the tokens that meet a subnormal factor. One thread uses it.
class alignas(64) PairedSums {
 public:
  using Arithmetic = gemm::BFloat16Pairs;
  using Stored = BFloat16;
  static KERNPROOF_INLINE F32 cells_of(const BFloat16* from) { return read_unaligned<F32>(from); }

  void sum(const Tensor& x, const Tensor& a, const lora::Run& run, const lora::Run& next, int64_t first, int64_t ranks,
           float* sums) {
    constexpr std::array kBlocks = {
        gemm::dot_block<1, kPairedTokens, 2, PairedSums>, gemm::dot_block<2, kPairedTokens, 2, PairedSums>,
        gemm::dot_block<3, kPairedTokens, 2, PairedSums>, gemm::dot_block<4, kPairedTokens, 2, PairedSums>};
    const int64_t width = x.size(1);
    const BFloat16 *tokens[kPairedTokens], *coming[kPairedTokens];
    for (int64_t t = 0; t < kPairedTokens; ++t) {
      tokens[t] = x.at<BFloat16>(run.tokens[std::min(t, run.count - 1)]);
      coming[t] = x.at<BFloat16>(next.tokens[std::min(t, next.count - 1)]);
    }
    for (int64_t rank = 0; rank < ranks; rank += 4) {
      const auto* const cells = reinterpret_cast<const float*>(a.at<BFloat16>(run.adapter, first + rank));
      kBlocks[std::min<int64_t>(4, ranks - rank) - 1](tokens, width, coming + rank / 4 % 3 * 2, 0, cells,
                                                      a.stride(1) / 2, sums + rank, 1, kItemRanks);
    }
    if (std::exchange(searched_, {run.adapter, first}) != std::pair(run.adapter, first)) {
      is_a_tiny_ = false;
      for (int64_t rank = 0; rank < ranks; ++rank)
        is_a_tiny_ |= has_subnormal(a.at<BFloat16>(run.adapter, first + rank), width);
    }
    for (int64_t t = 0; t < run.count; ++t) {
      if (!is_a_tiny_ && !has_subnormal(tokens[t], width)) continue;
      const lora::Run alone = {run.adapter, run.tokens + t, 1};
      std::fill_n(sums + t * kItemRanks, kItemRanks, 0.0f);
      sum_run<BFloat16>(x, a, alone, alone, first, ranks, sums + t * kItemRanks);
    }
  }

 private:
  std::pair<int64_t, int64_t> searched_ = {-1, 0};
  bool is_a_tiny_ = false;
};
#endif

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

  auto sum_all = [&]<int Tokens>(auto sum) {
    const lora::Runs runs(ids, Tokens);
    const int64_t parts = ceil_div(rows, kItemRanks), cost = x.size(1) * std::min(rows, kItemRanks) / 4 + 64;
    lora::in_pieces(runs.size() * parts, cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const lora::Run& run = runs[item / parts];
        const int64_t first = item % parts * kItemRanks, ranks = std::min(kItemRanks, rows - first);
        float sums[Tokens * kItemRanks] = {};
        sum(x, a, run, runs[std::min(item + 1, end - 1) / parts], first, ranks, sums);
        for (int64_t t = 0; t < run.count; ++t) {
          for (int64_t r = 0; r < ranks; ++r) result(run.tokens[t], first + r) = scale * sums[t * kItemRanks + r];
        }
      }
    });
  };
#if defined(KERNPROOF_BFLOAT16_DOT)
  if (can_pair(x, a)) {
    std::vector<PairedSums> by_thread(std::max(omp_get_max_threads(), omp_get_num_threads()));
    return sum_all.operator()<kPairedTokens>([&](auto&&... given) { by_thread[omp_get_thread_num()].sum(given...); });
  }
#endif
  auto* sum = sum_run<float>;
  with_float_type(x.dtype, [&]<class T>() { sum = sum_run<T>; });
  sum_all.operator()<kTileTokens>(sum);
}

}  // namespace

KERNPROOF_EXPORT(lora_shrink)

}  // namespace kernproof
