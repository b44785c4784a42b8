// The operands of a blocked product, in the caches: a block of x, transposed, and one strip of decoded weights.
#pragma once

#include <memory>

#include "gemm/tile.h"

namespace kernproof::gemm {

constexpr int kStripColumns = 12;
constexpr int kStripDepth = 256;
constexpr int kStripStride = kStripDepth + 16;
// Of a tile that is two vectors high: 24 sums where there are 32 registers, and 12 where there are 16.
constexpr int kTileColumns = kRegisters == 32 ? kStripColumns : kStripColumns / 2;

// Aligned, and not zeroed.
template <class V>
auto scratch(int64_t count) {
  return std::make_unique_for_overwrite<V[]>(count);
}

template <class Product>
class Panels {
 public:
  using Arithmetic = Product::Arithmetic;
  using Cell = Arithmetic::Cell;
  using Sums = Arithmetic::Sums;

  // For up to `vectors` times kLanes rows of x, `span` cells at a time.
  Panels(const Product& product, int64_t vectors, int64_t span)
      : product_(product), span_(span), x_(scratch<Sums>(vectors * span)) {}

  // Cells `start` to `start + count` of up to kLanes rows become vector v of the block.
  void pack_x(int64_t v, int64_t row, int64_t rows, int64_t start, int64_t count) {
    for (int64_t i = rows; i < kLanes; ++i) std::fill_n(line(i), kStripDepth, Cell{});
    for (int64_t k = 0; k < count; k += kStripDepth) {
      const int64_t depth = std::min<int64_t>(kStripDepth, count - k);
      for (int64_t i = 0; i < rows; ++i) product_.read_x(row + i, start + k, depth, line(i));
      for (int64_t cell = 0; cell < depth; cell += kLanes) {
        Sums square[kLanes], *const to = &x_[v * span_ + k + cell];
        unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA { square[i] = load(line(i) + cell); });
        transpose(square);
        unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA { to[i] = square[i]; });
      }
    }
  }

  // The strip from `column` on. Columns from `end` on are zero.
  void pack_weights(int64_t column, int64_t end, int64_t start, int64_t depth) {
    for (int64_t i = 0; i < kStripColumns; ++i) {
      if (column + i + kStripColumns < end) product_.prefetch(column + i + kStripColumns, start, depth);
      if (column + i < end) {
        product_.read_weights(column + i, start, depth, line(i));
      } else {
        std::fill_n(line(i), depth, Cell{});
      }
    }
  }

  // Adds the strip's products with the block, from the block's cell k on, to sums[v * stride + column].
  void multiply(int64_t vectors, int64_t k, int64_t depth, Sums* sums, int64_t stride) {
    int64_t v = 0;
    for (; v + 2 <= vectors; v += 2) {
      for (int column = 0; column < kStripColumns; column += kTileColumns) {
        multiply_tile<Arithmetic, 2, kTileColumns, kStripStride>(&x_[v * span_ + k], span_, line(column), depth,
                                                                 sums + v * stride + column, stride);
      }
    }
    if (v < vectors) {
      multiply_tile<Arithmetic, 1, kStripColumns, kStripStride>(&x_[v * span_ + k], span_, line(0), depth,
                                                                sums + v * stride, stride);
    }
  }

 private:
  Cell* line(int64_t i) { return lines_ + i * kStripStride; }

  const Product& product_;
  const int64_t span_;
  const std::unique_ptr<Sums[]> x_;
  alignas(64) Cell lines_[std::max(kLanes, kStripColumns) * kStripStride];
};

}  // namespace kernproof::gemm
