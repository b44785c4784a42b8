// A few rows of x against float weights that need no decoding. Three weight rows at a time go from memory to
// registers, where each is used for up to four rows of x, so memory sets the pace rather than the loads of x.
#pragma once

#include "gemm/multiply.h"

namespace kernproof::gemm {

constexpr int kFewRows = 8;
constexpr int kFewRowsColumns = 3;

// sums[row * sums_stride + i] = x[row] . weights[i]. The rows of x are padded with zeros to whole vectors.
template <int Rows, class T>
void dot_block(const T* const (&weights)[kFewRowsColumns], int64_t width, int64_t ahead, const float* x,
               int64_t x_stride, float* sums, int64_t sums_stride) {
  F32 partial[Rows * kFewRowsColumns] = {};
  const auto step = [&](int64_t k, auto read) KERNPROOF_INLINE_LAMBDA {
    F32 values[kFewRowsColumns];
    unrolled<kFewRowsColumns>([&](auto i) KERNPROOF_INLINE_LAMBDA { values[i] = read(weights[i] + k); });
    unrolled<Rows>([&](auto row) KERNPROOF_INLINE_LAMBDA {
      const F32 factor = load(x + row * x_stride + k);
      unrolled<kFewRowsColumns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
        partial[row * kFewRowsColumns + i] = multiply_add(factor, values[i], partial[row * kFewRowsColumns + i]);
      });
    });
  };
  int64_t k = 0;
#pragma GCC unroll 1
  for (const char* next = reinterpret_cast<const char*>(weights[0]) + ahead; k + kLanes <= width; k += kLanes) {
    // In address order, and at the pace at which the three rows are used up.
    prefetch_bytes(next, kFewRowsColumns * kLanes * sizeof(T));
    next += kFewRowsColumns * kLanes * sizeof(T);
    step(k, [](const T* from) KERNPROOF_INLINE_LAMBDA { return load(from); });
  }
  if (k < width) step(k, [&](const T* from) KERNPROOF_INLINE_LAMBDA { return load(from, width - k); });
  unrolled<Rows * kFewRowsColumns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
    sums[i / kFewRowsColumns * sums_stride + i % kFewRowsColumns] = reduce_add(partial[i]);
  });
}

// `product.matrix` holds the weights, of type T, in contiguous rows.
template <class T, class Product>
void multiply_few_rows(const Product& product) {
  constexpr decltype(&dot_block<1, T>) kBlocks[] = {dot_block<1, T>, dot_block<2, T>, dot_block<3, T>, dot_block<4, T>};
  const Tensor& matrix = product.matrix;
  const int64_t rows = product.rows, x_stride = product.depth + 16, at_once = ceil_div(rows, ceil_div(rows, 4));
  const int64_t ahead = kFewRowsColumns * matrix.stride(0) * sizeof(T);
  parallel_for(product.columns, rows * (1 + product.depth / kProductsPerElement), [&](int64_t begin, int64_t end) {
    const int64_t sums_stride = end - begin + kFewRowsColumns + kLanes;
    const auto x = scratch<F32>(rows * x_stride / kLanes);
    const auto sums = std::make_unique<float[]>(rows * sums_stride);
    float* const cells = reinterpret_cast<float*>(x.get());
    for (int64_t row = 0; row < rows; ++row) product.read_x(row, 0, product.depth, cells + row * x_stride);
    for (int64_t n = begin; n < end; n += kFewRowsColumns) {
      const T* weights[kFewRowsColumns];
      for (int i = 0; i < kFewRowsColumns; ++i) weights[i] = matrix.at<T>(std::min(n + i, end - 1));
      for (int64_t row = 0; row < rows; row += at_once) {
        kBlocks[std::min(at_once, rows - row) - 1](weights, matrix.size(1), ahead, cells + row * x_stride, x_stride,
                                                   &sums[row * sums_stride + n - begin], sums_stride);
      }
    }
    for (int64_t row = 0; row < rows; ++row) product.finish(row, begin, end - begin, &sums[row * sums_stride]);
  });
}

}  // namespace kernproof::gemm
