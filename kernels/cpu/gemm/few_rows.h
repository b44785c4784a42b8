// A few rows of x against weights that need next to no decoding. Several weight rows at a time go from memory to
// registers, where each is used for up to four rows of x, and nothing is packed or transposed. The `Product` also has:
//
//   matrix, Stored           the weights, in contiguous rows, and the type of their elements
//   cells_of(from)           a vector of cells from them
#pragma once

#include "gemm/multiply.h"

namespace kernproof::gemm {

// sums[row * sums_stride + i] = x[row] . weights[i]. The rows of x are padded with zeros to whole vectors.
// Meanwhile it fetches `fetch_step` bytes from `next` on for each vector.
template <int Rows, int Columns, class Product, class T = Product::Stored, class Cell = Product::Arithmetic::Cell>
void dot_block(const T* const (&weights)[Columns], int64_t width, const char* next, int64_t fetch_step, const Cell* x,
               int64_t x_stride, Cell* sums, int64_t sums_stride) {
  using Arithmetic = Product::Arithmetic;
  using Sums = Arithmetic::Sums;
  constexpr int kStep = kLanes * Arithmetic::kPerCell;
  Sums partial[Rows * Columns];
  unrolled<Rows * Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA { partial[i] = Sums{}; });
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
  for (int64_t k = 0; k < whole; k += kStep, x += kLanes, next += fetch_step) {
    for (int64_t line = 0; line < fetch_step; line += 64) __builtin_prefetch(next + line, 0, 2);
    step([&](int i) KERNPROOF_INLINE_LAMBDA { return Product::cells_of(weights[i] + k); });
  }
  if (whole < width) step([&](int i) KERNPROOF_INLINE_LAMBDA { return Product::cells_of(tails[i]); });
  unrolled<Rows * Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
    sums[i / Columns * sums_stride + i % Columns] = reduce_add(partial[i]);
  });
}

template <int Columns, class Product>
void multiply_few_rows(const Product& product) {
  using T = Product::Stored;
  using Arithmetic = Product::Arithmetic;
  using Cell = Arithmetic::Cell;
  constexpr decltype(&dot_block<1, Columns, Product>) kBlocks[] = {
      dot_block<1, Columns, Product>, dot_block<2, Columns, Product>, dot_block<3, Columns, Product>,
      dot_block<4, Columns, Product>};
  const Tensor& matrix = product.matrix;
  const int64_t rows = product.rows, x_stride = product.depth + 16;
  const int64_t passes = ceil_div(rows, 4), at_once = ceil_div(rows, passes);
  // The passes over some weight rows share the fetching of the next ones, in address order and at an even pace.
  const int64_t ahead = Columns * matrix.stride(0) * sizeof(T), pass_bytes = ahead / passes;
  const int64_t fetch_step = Columns * kLanes * Arithmetic::kPerCell * sizeof(T) / passes;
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
      for (int64_t row = 0; row < rows; row += at_once, next += pass_bytes) {
        kBlocks[std::min(at_once, rows - row) - 1](weights, matrix.size(1), next, fetch_step, cells + row * x_stride,
                                                   x_stride, &sums[row * sums_stride + n - begin], sums_stride);
      }
    }
    for (int64_t row = 0; row < rows; ++row) product.finish(row, begin, end - begin, &sums[row * sums_stride]);
  });
}

}  // namespace kernproof::gemm
