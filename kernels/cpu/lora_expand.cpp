// lora_expand and lora_embedding. B has each output's ranks side by side, so a block of it is transposed once for a
// run of tokens; then every output is a lane, and is summed rank by rank whatever the batch or the threads.
#include "export.h"
#include "lora.h"
#include "parallel.h"

namespace kernproof {
namespace {

using lora::kTileTokens;

constexpr int kTileVectors = 4;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kPanelFloats = 4096;  // half of the first-level cache
constexpr int64_t kLongestRun = 192;

using Quad = Vector<uint32_t, 4>;

// Interleaves the lower or the upper two words of each 16 bytes.
template <int Upper>
KERNPROOF_INLINE U32 zip(U32 a, U32 b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, (I / 4 * 4 + 2 * Upper + I % 4 / 2 + I % 2 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// 16 bytes from every fourth row, as one vector.
template <int Lanes = kLanes>
KERNPROOF_INLINE auto every_fourth(const char* from, int64_t row_bytes) {
  if constexpr (Lanes == 4) {
    return read_unaligned<Quad>(from);
  } else {
    const auto low = every_fourth<Lanes / 2>(from, row_bytes);
    const auto high = every_fourth<Lanes / 2>(from + Lanes / 2 * row_bytes, row_bytes);
    return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
      return __builtin_shufflevector(low, high, I...);
    }(std::make_integer_sequence<int, Lanes>());
  }
}

// From kLanes rows of float or bfloat16, one vector for each rank. Whole groups of 16 bytes are read.
template <class T>
KERNPROOF_INLINE void transpose(const T* rows, int64_t stride, int64_t ranks, F32* to) {
  const int64_t row_bytes = stride * sizeof(T);
  for (int64_t rank = 0; rank < ranks; rank += 16 / sizeof(T)) {
    const auto row = [&](int index) KERNPROOF_INLINE_LAMBDA {
      return every_fourth(reinterpret_cast<const char*>(rows + rank) + index * row_bytes, row_bytes);
    };
    const U32 r0 = row(0), r1 = row(1), r2 = row(2), r3 = row(3);
    const U32 a = zip<0>(r0, r2), b = zip<1>(r0, r2), c = zip<0>(r1, r3), d = zip<1>(r1, r3);
    const U32 words[4] = {zip<0>(a, c), zip<1>(a, c), zip<0>(b, d), zip<1>(b, d)};
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        to[(rank + word) * kTileVectors] = F32(words[word]);
      } else {
        to[(rank + 2 * word) * kTileVectors] = F32(words[word] << 16);
        to[(rank + 2 * word + 1) * kTileVectors] = F32(words[word] & 0xFFFF0000);
      }
    }
  }
}

// Columns of one adapter's B as floats: for each tile of columns, for each rank, kTileVectors vectors.
class Panel {
 public:
  Panel(int64_t ranks, int64_t columns)
      : ranks_(ranks),
        padded_(ceil_div(ranks, kLanes) * kLanes),
        vectors_(std::make_unique_for_overwrite<F32[]>((columns / kLanes + 1) * padded_)),
        widened_(reinterpret_cast<float*>(&vectors_[columns / kLanes * padded_])) {}

  F32* tile(int64_t column) const { return &vectors_[column / kTileColumns * kTileVectors * padded_]; }

  template <class T>
  void fill(const Tensor& b, int64_t adapter, int64_t first, int64_t count) {
    const bool is_direct = b.stride(2) == 1 && ranks_ % (16 / sizeof(T)) == 0;
    for (int64_t column = 0; column < ceil_div(count, kTileColumns) * kTileColumns; column += kLanes) {
      F32* to = tile(column) + column / kLanes % kTileVectors;
      if constexpr (!std::is_same_v<T, Half>) {
        if (is_direct && column + kLanes <= count) {
          transpose(b.at<T>(adapter, first + column), b.stride(1), ranks_, to);
          continue;
        }
      }
      for (int64_t row = 0; row < kLanes; ++row) {
        // Past the last column it is that column again, whose extra sums are not stored.
        const T* from = b.at<T>(adapter, first + std::min(column + row, count - 1));
        lora::widen(from, b.stride(2), ranks_, widened_ + row * padded_);
      }
      transpose(widened_, padded_, ranks_, to);
    }
  }

 private:
  int64_t ranks_, padded_;
  std::unique_ptr<F32[]> vectors_;
  float* widened_;
};

// The float32 rows that multiply B: row t of slice s starts at `values + s * slice + t * token`.
struct Inputs {
  const float* values;
  int64_t slice, token, rank;
};

// Columns from `first` on, all of one slice.
struct Block {
  int64_t slice, first, count;
};

template <class T>
__attribute__((noinline)) void add_strided(T* y, int64_t stride, int64_t count, const F32* sums) {
  alignas(64) float values[kTileColumns];
  T rounded[kTileColumns];
  lora::widen(y, stride, count, values);
  for (int64_t i = 0; i < count; i += kLanes) store(rounded + i, load(values + i) + sums[i / kLanes]);
  for (int64_t i = 0; i < count; ++i) y[i * stride] = rounded[i];
}

// `ahead` are the rows of the next tile, which lie anywhere, so that no hardware prefetcher would find them.
template <int Tokens, class T>
void add_rows(const Panel& panel, int64_t ranks, int64_t count, const float* const* h, int64_t h_stride, T* const* y,
              int64_t y_stride, T* const* ahead) {
  for (int64_t column = 0; column < count; column += kTileColumns) {
    F32 sums[Tokens][kTileVectors] = {};
    const F32* weights = panel.tile(column);
    for (int64_t left = ranks, at = 0; left > 0; --left, at += h_stride, weights += kTileVectors) {
      F32 inputs[Tokens];
#pragma GCC unroll 4
      for (int t = 0; t < Tokens; ++t) inputs[t] = splat(h[t][at]);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
#pragma GCC unroll 4
        for (int t = 0; t < Tokens; ++t) sums[t][v] = multiply_add(inputs[t], weights[v], sums[t][v]);
      }
    }
#pragma GCC unroll 4
    for (int t = 0; t < Tokens; ++t) {
      T* to = y[t] + column * y_stride;
      if (y_stride != 1 || column + kTileColumns > count) {
        const F32 spilled[] = {sums[t][0], sums[t][1], sums[t][2], sums[t][3]};
        add_strided(to, y_stride, std::min(kTileColumns, count - column), spilled);
        continue;
      }
      for (size_t i = 0; i < kTileColumns; i += 64 / sizeof(T)) __builtin_prefetch(ahead[t] + column + i, 1);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) store(to + v * kLanes, load(to + v * kLanes) + sums[t][v]);
    }
  }
}

template <class T>
void add_block(const Tensor& y, int64_t offset, const Inputs& h, const Tensor& b, const lora::Run& run,
               const Block& block, Panel& panel) {
  panel.fill<T>(b, run.adapter, block.first, block.count);
  for (int64_t done = 0, count; done < run.count; done += count) {
    count = run.count - done == 4 ? 2 : std::min<int64_t>(kTileTokens, run.count - done);  // one alone is slow
    const auto token = [&](int64_t index) { return run.tokens[std::min(done + index, run.count - 1)]; };
    const float* inputs[kTileTokens];
    T *rows[kTileTokens], *ahead[kTileTokens];
    for (int t = 0; t < kTileTokens; ++t) {
      inputs[t] = h.values + block.slice * h.slice + token(t) * h.token;
      rows[t] = y.at<T>(token(t), offset + block.first);
      ahead[t] = y.at<T>(token(count + t), offset + block.first);
    }
    lora::with_token_count(count, [&]<int Tokens>() {
      add_rows<Tokens>(panel, b.size(2), block.count, inputs, h.rank, rows, y.stride(1), ahead);
    });
  }
}

void expand(const Tensor& y, const Inputs& h, const Tensor& b, const Tensor& ids, int64_t offset,
            const std::optional<Tensor>& widths) {
  const int64_t ranks = b.size(2);
  if (ranks == 0 || b.size(1) == 0) return;
  const lora::Runs runs(ids, kLongestRun);
  if (runs.size() == 0) return;
  if (ranks > int64_t(1) << 40) throw std::bad_alloc();  // only with a stride of 0; the panel's size would overflow

  const int64_t columns = std::clamp<int64_t>(kPanelFloats / ranks / kTileColumns, 1, 16) * kTileColumns;
  std::vector<Block> blocks;
  for (int64_t slice = 0, first = 0; slice < (widths ? widths->size(0) : 1); ++slice) {
    const int64_t end = first + (widths ? widths->index(slice) : b.size(1));
    for (; first < end; first += blocks.back().count) blocks.push_back({slice, first, std::min(columns, end - first)});
  }

  auto* add = add_block<float>;
  with_float_type(y.dtype, [&]<class T>() { add = add_block<T>; });
  const int64_t cost = std::min(columns, b.size(1)) * ranks * (runs.tokens() / runs.size() + 2) / 8;
  // Threads share out the columns, which is even however the tokens are spread. Each then goes along B and y.
  parallel_for(blocks.size() * runs.size(), cost, [&](int64_t begin, int64_t end) {
    Panel panel(ranks, columns);
    for (int64_t run = 0; run < runs.size(); ++run) {
      for (int64_t block = ceil_div(begin - run, runs.size()); block * runs.size() + run < end; ++block) {
        add(y, offset, h, b, runs[run], blocks[block], panel);
      }
    }
  });
}

void lora_expand(Tensor y, Tensor h, Tensor b, Tensor ids, int64_t offset, std::optional<Tensor> output_slices) {
  const Inputs inputs = {h.at<float>(), h.stride(0), h.stride(h.rank - 2), h.stride(h.rank - 1)};
  expand(y, inputs, b, ids, offset, output_slices);
}

void lora_embedding(Tensor y, Tensor tokens, Tensor a, Tensor b, Tensor ids) {
  const int64_t count = y.size(0), ranks = a.size(2);
  if (y.size(1) == 0) return;
  if (ranks > 0 && count > (int64_t(1) << 60) / ranks) throw std::bad_alloc();
  const auto h = std::make_unique_for_overwrite<float[]>(count * ranks + kLanes);
  with_float_type(a.dtype, [&]<class T>() {
    for (int64_t t = 0; t < count; ++t) {
      if (ids.index(t) >= 0) lora::widen(a.at<T>(ids.index(t), tokens.index(t)), a.stride(2), ranks, &h[t * ranks]);
    }
  });
  expand(y, {h.get(), 0, ranks, 1}, b, ids, 0, std::nullopt);
}

}  // namespace

KERNPROOF_EXPORT(lora_expand)
KERNPROOF_EXPORT(lora_embedding)

}  // namespace kernproof
