// A few rows of x against weights that need next to no decoding. Several weight rows at a time go from memory to
// registers, where each is used for up to four rows of x, and nothing is packed or transposed. The `Product` also has:
//
//   matrix, Stored           the weights, in contiguous rows, and the type of their elements
//   cells_of(from)           a vector of cells from them
#pragma once

#include <functional>

#include "gemm/multiply.h"

namespace kernproof::gemm {

// sums[row * sums_stride + i] = x[row] . weights[i]. The rows of x are padded with zeros to whole vectors.
// Meanwhile it fetches, from `next` on, a `Share`th as many bytes as it reads.
template <int Rows, int Columns, int Share, class Product, class T = Product::Stored, class Cell = Product::Arithmetic::Cell>
void dot_block(const T* const (&weights)[Columns], int64_t width, const char* next, const Cell* x,
               int64_t x_stride, Cell* sums, int64_t sums_stride) {
  using Arithmetic = Product::Arithmetic;
  using Sums = Arithmetic::Sums;
  constexpr int kStep = kLanes * Arithmetic::kPerCell;
  constexpr int kFetched = Columns * kStep * sizeof(T) / Share, kSums = round_up(Rows * Columns, kLanes);
  Sums partial[kSums];
  unrolled<kSums>([&](auto i) KERNPROOF_INLINE_LAMBDA { partial[i] = Sums{}; });
  const auto step = [&](auto read) KERNPROOF_INLINE_LAMBDA {
    Sums values[Columns];
    unrolled<Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA { values[i] = read(i); });
    unrolled<Rows>([&](auto row) KERNPROOF_INLINE_LAMBDA {
      Sums factor = load(x + row * x_stride);
      keep_in_register(factor);
      unrolled<Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
        partial[row * Columns + i] = Arithmetic::accumulate(partial[row * Columns + i], factor, values[i]);
        pin(partial[row * Columns + i]);
      });
    });
  };
  const int64_t whole = width / kStep * kStep;
  T tails[Columns][kStep];
  for (int i = 0; whole < width && i < Columns; ++i) {
    std::fill(std::copy(weights[i] + whole, weights[i] + width, tails[i]), tails[i] + kStep, T{});
  }
#pragma GCC unroll 1
  for (int64_t k = 0; k < whole; k += kStep, x += kLanes, next += kFetched) {
    for (int64_t line = 0; line < kFetched; line += 64) __builtin_prefetch(next + line, 0, 2);
    step([&](int i) KERNPROOF_INLINE_LAMBDA { return Product::cells_of(weights[i] + k); });
  }
  if (whole < width) step([&](int i) KERNPROOF_INLINE_LAMBDA { return Product::cells_of(tails[i]); });
  Cell totals[kSums];
  unrolled<kSums / kLanes>([&](auto v) KERNPROOF_INLINE_LAMBDA { store(totals + v * kLanes, reduce_each(partial + v * kLanes, std::plus())); });
  for (int row = 0; row < Rows; ++row) std::memcpy(sums + row * sums_stride, totals + row * Columns, Columns * sizeof(Cell));
}

template <int Columns, class Product>
void multiply_few_rows(const Product& product) {
  using T = Product::Stored;
  using Arithmetic = Product::Arithmetic;
  using Cell = Arithmetic::Cell;
  using Block = decltype(&dot_block<1, Columns, 1, Product>);
  constexpr Block kBlocks[] = {dot_block<1, Columns, 1, Product>, dot_block<2, Columns, 1, Product>,
                               dot_block<3, Columns, 1, Product>, dot_block<4, Columns, 1, Product>};
  const Tensor& matrix = product.matrix;
  const int64_t rows = product.rows, x_stride = product.depth + 16;
  const int64_t ahead = Columns * matrix.stride(0) * sizeof(T);
  parallel_for(product.columns, rows * (1 + product.depth / kProductsPerElement), [&](int64_t begin, int64_t end) {
    const int64_t sums_stride = end - begin + Columns + kLanes;
    const auto x = scratch<typename Arithmetic::Sums>(rows * x_stride / kLanes);
    const auto sums = std::make_unique<Cell[]>(rows * sums_stride);
    Cell* const cells = reinterpret_cast<Cell*>(x.get());
    for (int64_t row = 0; row < rows; ++row) product.read_x(row, 0, product.depth, cells + row * x_stride);
    for (int64_t n = begin; n < end; n += Columns) {
      const T* weights[Columns];
      for (int i = 0; i < Columns; ++i) weights[i] = matrix.at<T>(std::min(n + i, end - 1));
      const char* next = reinterpret_cast<const char*>(weights[0]) + ahead;
      for (int64_t row = 0; row < rows; row += 4) {
        // The passes over these weights share the fetching of the next ones, in address order and at an even pace.
        const bool shares = rows >= 8 && row + 4 <= rows;
        const Block block = !shares ? kBlocks[std::min<int64_t>(4, rows - row) - 1] : rows < 12 ? dot_block<4, Columns, 2, Product> : dot_block<4, Columns, 3, Product>;
        block(weights, matrix.size(1), next + (shares ? std::min<int64_t>(row / 4, 2) * ahead / (rows < 12 ? 2 : 3) : 0), cells + row * x_stride, x_stride, &sums[row * sums_stride + n - begin], sums_stride);
      }
    }
    for (int64_t row = 0; row < rows; ++row) product.finish(row, begin, end - begin, &sums[row * sums_stride]);
  });
}

}  // namespace kernproof::gemm
