// Weight rows whose groups of codes share a scale. `Codes` says how they are stored:
//
//   kChunk, kChunkBytes, matrix, width, group_size
//   group(n, index)          a `Group`, with a `scale` in every lane and decode(bytes, values) for one chunk
//   read_mixed(n, k, to)     any chunk, scaled: a strided one, the last one, or one that crosses groups
#pragma once

#include "gemm/multiply.h"
#include "tensor.h"

namespace kernproof::gemm {

// Codes k to k + count of row n, times their scales.
template <class Codes>
void read_groups(const Codes& codes, int64_t n, int64_t k, int64_t count, float* to) {
  constexpr int kChunk = Codes::kChunk, kVectors = kChunk / kLanes;
  const int64_t end = k + count, size = codes.group_size;
  const bool is_dense = codes.matrix.stride(1) == 1;
  const char* const row = codes.matrix.template at<char>(n);
  for (int64_t index = uint64_t(k) / size; k < end; ++index) {
    const int64_t stop = std::min((index + 1) * size, end);
    if (is_dense && k + kChunk <= stop) {
      const auto group = codes.group(n, index);
      for (; k + kChunk <= stop; k += kChunk, to += kChunk) {
        F32 values[kVectors];
        group.decode(row + uint64_t(k) / (kChunk / Codes::kChunkBytes), values);
        unrolled<kVectors>([&](auto v) KERNPROOF_INLINE_LAMBDA { store(to + v * kLanes, values[v] * group.scale); });
      }
    }
    for (; k < stop; k += kChunk, to += kChunk) codes.read_mixed(n, k, to);
  }
}

// What a `Product` needs of its weights.
template <class Codes>
struct GroupedWeights {
  using Arithmetic = Floats;
  static constexpr int kChunk = Codes::kChunk;
  static constexpr int kPerByte = kChunk / Codes::kChunkBytes;

  Codes weights;
  int64_t columns = weights.matrix.size(0), depth = round_up(weights.width, kChunk);
  bool has_whole_chunks = weights.group_size % kChunk == 0 || weights.group_size == weights.width;
  int64_t streamable = weights.matrix.stride(1) == 1 && has_whole_chunks ? weights.width / kChunk * kChunk : 0;

  void read_weights(int64_t n, int64_t start, int64_t count, float* to) const {
    read_groups(weights, n, start, count, to);
  }

  void prefetch(int64_t n, int64_t start, int64_t count) const {
    prefetch_bytes(weights.matrix.template at<char>(n, start / kPerByte), count / kPerByte);
  }

  template <int Rows>
  KERNPROOF_INLINE void dot(int64_t n, int64_t start, int64_t count, const float* x, F32 (&sums)[Rows]) const {
    constexpr int kVectors = kChunk / kLanes, kChains = Rows == 1 ? 4 : 2;
    const Codes codes = weights;  // a copy that no store can alias stays in registers
    const int64_t size = codes.group_size, ahead = stream_lookahead(codes.matrix.stride(0));
    const char* bytes = codes.matrix.template at<char>(n) + start / kPerByte;
    const char* const end = bytes + count / kPerByte;
    int64_t index = start / size;
    for (const char* boundary = bytes + ((index + 1) * size - start) / kPerByte; bytes < end; ++index) {
      const auto group = codes.group(n, index);
      F32 partial[Rows * kChains] = {};
      auto add_chunk = [&](auto) KERNPROOF_INLINE_LAMBDA {
        F32 values[kVectors];
        group.decode(bytes, values);
        unrolled<kVectors * Rows>([&](auto i) KERNPROOF_INLINE_LAMBDA {
          constexpr int kRow = i % Rows, kVector = i / Rows;
          F32& sum = partial[kRow * kChains + kVector % kChains];
          sum = multiply_add(load(x + kRow * kStreamSpan<Rows> + kVector * kLanes), values[kVector], sum);
        });
        bytes += Codes::kChunkBytes, x += kChunk;
      };
      const char* const stop = std::min(boundary, end);
      while (stop - bytes >= 64) {
        __builtin_prefetch(bytes + ahead);
        unrolled<64 / Codes::kChunkBytes>(add_chunk);
      }
      while (bytes < stop) {
        __builtin_prefetch(bytes + ahead);
        add_chunk(0);
      }
      boundary += size / kPerByte;
      unrolled<Rows>([&](auto row) KERNPROOF_INLINE_LAMBDA {
        F32 sum = partial[row * kChains] + partial[row * kChains + 1];
        if constexpr (kChains == 4 && kVectors > 2) sum += partial[2] + partial[3];
        sums[row] = multiply_add(sum, group.scale, sums[row]);
      });
    }
  }
};

}  // namespace kernproof::gemm
