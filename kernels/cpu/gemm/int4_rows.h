// A few rows of x against 4-bit weights, where a vector holds all 16 values that a group's codes stand for. One lookup
// then gives scaled weights, which go from memory to registers and meet up to eight rows of x there.
#pragma once

#include <functional>

#include "gemm/int4.h"
#include "gemm/multiply.h"

#if defined(KERNPROOF_AVX512)
namespace kernproof::gemm {

class Int4Rows {
 public:
  // More rows fill the two vectors of a blocked product's tile well enough.
  static constexpr int kMostRows = 24;

  template <class Product>
  static bool takes(const Product& product) {
    return product.rows <= kMostRows && product.streamable == product.depth;
  }

  // The columns from `begin` up to `end`, on this thread.
  template <class Product>
  static void multiply(const Product& product, int64_t begin, int64_t end) {
    constexpr std::array kPasses = {pass<1, Product>, pass<2, Product>, pass<3, Product>, pass<4, Product>,
                                    pass<5, Product>, pass<6, Product>, pass<7, Product>, pass<8, Product>};
    for (int64_t row = 0, passes = ceil_div(product.rows, kPasses.size()); passes > 0; --passes) {
      const int64_t rows = (product.rows - row) / passes;
      kPasses[rows - 1](product, row, begin, end - begin);
      row += rows;
    }
  }

 private:
  static constexpr int kChunk = Int4Decoder::kChunk, kChunkBytes = kChunk / 2;
  // As much of each row of x as stays in the first-level cache.
  template <int Rows>
  static constexpr int kSpan = 8192 / Rows / 128 * 128;
  template <int Rows>
  static constexpr int kStride = kSpan<Rows> + kLanes;

  alignas(64) static constexpr auto kDifferences = [] {
    std::array<float, 31> values = {};
    for (int i = 0; i < 31; ++i) values[i] = float(i - 15);
    return values;
  }();

  template <int Rows, class Product>
  static void pass(const Product& product, int64_t first_row, int64_t first, int64_t columns) {
    constexpr int kColumns = Rows <= 5 ? 4 : 3;
    alignas(64) float x[Rows * kStride<Rows>];
    const int64_t stride = columns + kLanes;
    const auto totals = std::make_unique<float[]>(Rows * stride);
    for (int64_t start = 0; start < product.depth; start += kSpan<Rows>) {
      const int64_t count = std::min<int64_t>(kSpan<Rows>, product.depth - start);
      for (int row = 0; row < Rows; ++row) product.read_x(first_row + row, start, count, x + row * kStride<Rows>);
      for (int64_t column = 0; column < columns; column += kColumns) {
        add_block<Rows, kColumns>(product.weights, first + column, first + columns - 1, start, count, x,
                                  &totals[column], stride);
      }
    }
    for (int row = 0; row < Rows; ++row) product.finish(first_row + row, first, columns, &totals[row * stride]);
  }

  // Adds x[row] . weights[n + i] to totals[row * stride + i]. Weight rows past `last` repeat it.
  template <int Rows, int Columns, class Codes>
  static KERNPROOF_INLINE void add_block(const Codes& codes, int64_t n, int64_t last, int64_t start, int64_t count,
                                         const float* x, float* totals, int64_t stride) {
    constexpr int kSums = round_up(Rows * Columns, kLanes);
    const int64_t ahead = 2 * Columns * codes.matrix.stride(0), size = codes.group_size, end = start + count;
    const uint8_t* bytes[Columns];
    for (int i = 0; i < Columns; ++i) bytes[i] = codes.matrix.template at<uint8_t>(std::min(n + i, last));
    F32 sums[kSums];
    unrolled<kSums>([&](auto i) KERNPROOF_INLINE_LAMBDA { sums[i] = F32{}; });
    for (int64_t index = start / size, place = start / 2; place < end / 2; ++index) {
      F32 tables[Columns];
      unrolled<Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
        const int64_t row = std::min(n + i, last);
        tables[i] = load(&kDifferences[15 - codes.zero_point(row, index)]) * codes.scale(row, index);
      });
#pragma GCC unroll 1
      for (const int64_t stop = std::min((index + 1) * size, end) / 2; place < stop; place += kChunkBytes) {
        I32 pairs[Columns];
        unrolled<Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
          prefetch_bytes(bytes[i] + place, 1, ahead);
          pairs[i] = load(bytes[i] + place);
        });
        unrolled<2>([&](auto half) KERNPROOF_INLINE_LAMBDA {
          F32 values[Columns];
          unrolled<Columns>([&](auto i)
                                KERNPROOF_INLINE_LAMBDA { values[i] = look_up(tables[i], pairs[i] >> 4 * half); });
          unrolled<Rows>([&](auto row) KERNPROOF_INLINE_LAMBDA {
            F32 factor = load(x + row * kStride<Rows>);
            keep_in_register(factor);
            unrolled<Columns>([&](auto i) KERNPROOF_INLINE_LAMBDA {
              sums[row * Columns + i] = multiply_add(factor, values[i], sums[row * Columns + i]);
              keep_in_register(sums[row * Columns + i]);
            });
          });
          x += kLanes;
        });
      }
    }
    float reduced[kSums];
    unrolled<kSums / kLanes>([&](auto v) KERNPROOF_INLINE_LAMBDA {
      store(reduced + v * kLanes, reduce_each(sums + v * kLanes, std::plus()));
    });
    for (int row = 0; row < Rows; ++row)
      for (int i = 0; i < Columns; ++i) totals[row * stride + i] += reduced[row * Columns + i];
  }
};

}  // namespace kernproof::gemm
#endif
