// Weight rows whose groups of codes share a scale. `Codes` says how they are stored, counting in cells:
//
//   Arithmetic, kChunk, kChunkBytes, matrix, width, group_size
//   scale(n, index)
//   group(n, index)          a `Group`, with a `scale` in every lane and decode(bytes, values) for one chunk
//   read_mixed(n, k, to)     any chunk, scaled: a strided one, the last one, or one that crosses groups
//   kCodes                   optional: which of a chunk's codes is decoded into each place, in every group alike
//   kDecodesGroupsAlike      optional: a `Group` differs from the next in its scale alone, and cells stay unscaled
//
// Cells that hold two numbers stay unscaled, and such codes must have no mixed chunks.
#pragma once

#include <algorithm>

#include "gemm/multiply.h"
#include "tensor.h"

namespace kernproof::gemm {

template <class Codes>
constexpr int64_t bytes_of(uint64_t cells) {
  return Codes::kChunk >= Codes::kChunkBytes ? cells / std::max(Codes::kChunk / Codes::kChunkBytes, 1)
                                             : cells * (Codes::kChunkBytes / Codes::kChunk);
}

// Groups of 8, 16 or 32 that are no longer than a chunk, as FP4's are, have loops that scale each value.
template <class Codes>
concept TakesShortGroups = Codes::Arithmetic::kPerCell == 1 && requires { Codes::kCodes; };

template <class Codes>
bool has_short_groups(const Codes& codes) {
  const int64_t size = codes.group_size;
  return TakesShortGroups<Codes> && codes.matrix.stride(1) == 1 && size <= Codes::kChunk &&
         (size == 8 || size == 16 || size == 32);
}

// Calls use(cell - k, scaled values) for each chunk of cells k to k + count of row n. `bytes` are those of cell k.
template <TakesShortGroups Codes, class Use>
KERNPROOF_INLINE void for_short_groups(const Codes codes, int64_t n, int64_t k, int64_t count, const char* bytes,
                                       Use use) {
  constexpr int kChunk = Codes::kChunk, kVectors = kChunk / kLanes;
  const auto decoder = codes.group(n, 0);
  auto run = [&]<int Size>() KERNPROOF_INLINE_LAMBDA {
    for (int64_t i = 0, index = k / Size; i < count; i += kChunk, bytes += Codes::kChunkBytes) {
      F32 scales[kChunk / Size], values[kVectors];
      unrolled<kChunk / Size>([&](auto each)
                                  KERNPROOF_INLINE_LAMBDA { scales[each] = splat(codes.scale(n, index++)); });
      decoder.decode(bytes, values);
      unrolled<kVectors>([&](auto v) KERNPROOF_INLINE_LAMBDA {
        // Most vectors lie within one group, and need no blend.
        constexpr const int32_t* kOwn = &Codes::kCodes[v * kLanes];
        constexpr int kFirst = *std::min_element(kOwn, kOwn + kLanes) / Size;
        constexpr int kLast = *std::max_element(kOwn, kOwn + kLanes) / Size;
        F32 scale = scales[kFirst];
        for (int each = kFirst + 1; each <= kLast; ++each) scale = load(kOwn) >= each * Size ? scales[each] : scale;
        values[v] *= scale;
      });
      use(i, values);
    }
  };
  if constexpr (kChunk >= 32) {
    if (codes.group_size == 32) return run.template operator()<32>();
  }
  codes.group_size == 16 ? run.template operator()<16>() : run.template operator()<8>();
}

// Cells k to k + count of row n. Whole chunks are read from `bytes`, which are those of cell k.
template <class Codes>
void read_groups(const Codes& codes, int64_t n, int64_t k, int64_t count, float* to, const char* bytes) {
  constexpr int kChunk = Codes::kChunk, kVectors = kChunk / kLanes;
  constexpr bool kScales = Codes::Arithmetic::kPerCell == 1;
  constexpr bool kIgnoresGroups = requires { Codes::kDecodesGroupsAlike; };
  const int64_t end = k + count, size = kIgnoresGroups ? end : codes.group_size;
  const bool is_dense = codes.matrix.stride(1) == 1;
  if constexpr (TakesShortGroups<Codes>) {
    if (has_short_groups(codes)) {
      const int64_t whole = std::min(count, codes.width - k) / kChunk * kChunk;
      for_short_groups(codes, n, k, whole, bytes, [&](int64_t i, const auto& values) KERNPROOF_INLINE_LAMBDA {
        unrolled<kVectors>([&](auto v) KERNPROOF_INLINE_LAMBDA { store(to + i + v * kLanes, values[v]); });
      });
      k += whole, to += whole, bytes += bytes_of<Codes>(whole);
    }
  }
  for (int64_t index = kIgnoresGroups ? 0 : uint64_t(k) / size; k < end; ++index) {
    const int64_t stop = std::min((index + 1) * size, end);
    if (is_dense && k + kChunk <= stop) {
      const auto group = codes.group(n, index);
      for (; k + kChunk <= stop; k += kChunk, to += kChunk, bytes += Codes::kChunkBytes) {
        F32 values[kVectors];
        group.decode(bytes, values);
        unrolled<kVectors>([&](auto v) KERNPROOF_INLINE_LAMBDA {
          store(to + v * kLanes, kScales ? values[v] * group.scale : values[v]);
        });
      }
    }
    if constexpr (kScales) {
      for (; k < stop; k += kChunk, to += kChunk, bytes += Codes::kChunkBytes) codes.read_mixed(n, k, to);
    }
  }
}

template <class Codes>
void read_groups(const Codes& codes, int64_t n, int64_t k, int64_t count, float* to) {
  read_groups(codes, n, k, count, to, codes.matrix.template at<char>(n) + bytes_of<Codes>(k));
}

// What a `Product` needs of its weights.
template <class Codes>
struct GroupedWeights {
  using Arithmetic = Codes::Arithmetic;
  static constexpr int kChunk = Codes::kChunk;
  static constexpr bool kScalesSums = Arithmetic::kPerCell > 1;

  Codes weights;
  int64_t columns = weights.matrix.size(0), depth = round_up(weights.width, kChunk);
  bool has_whole_chunks = weights.group_size % kChunk == 0 || weights.group_size == weights.width;
  bool is_short = has_short_groups(weights);
  int64_t streamable =
      is_short || (weights.matrix.stride(1) == 1 && has_whole_chunks) ? weights.width / kChunk * kChunk : 0;

  int64_t cells_per_group() const { return weights.group_size; }
  KERNPROOF_INLINE float weight_scale(int64_t n, int64_t index) const { return weights.scale(n, index); }

  void read_weights(int64_t n, int64_t start, int64_t count, float* to) const {
    read_groups(weights, n, start, count, to);
  }

  StoredBytes stored_bytes(int64_t n, int64_t start, int64_t count) const {
    return {weights.matrix.template at<char>(n, bytes_of<Codes>(start)), bytes_of<Codes>(count)};
  }

  template <int Rows>
  KERNPROOF_INLINE void dot(int64_t n, int64_t start, int64_t count, const float* x, F32 (&sums)[Rows]) const {
    if constexpr (TakesShortGroups<Codes>) {
      if (is_short) return dot_short_groups<Rows>(n, start, count, x, sums);
    }
    dot_scaled<Rows>(n, start, count, x, sums, [](F32 sum, int, int64_t) KERNPROOF_INLINE_LAMBDA { return sum; });
  }

  template <int Rows>
  KERNPROOF_INLINE void dot_short_groups(int64_t n, int64_t start, int64_t count, const float* x,
                                         F32 (&sums)[Rows]) const {
    constexpr int kChains = Rows == 4 ? 1 : 2;
    const char* const bytes = weights.matrix.template at<char>(n) + bytes_of<Codes>(start);
    const int64_t ahead = stream_lookahead(weights.matrix.stride(0));
    F32 partial[Rows * kChains] = {};
    for_short_groups(weights, n, start, count, bytes, [&](int64_t k, const auto& values) KERNPROOF_INLINE_LAMBDA {
      prefetch_bytes(bytes + bytes_of<Codes>(k), 1, ahead);
      unrolled<kChunk / kLanes * Rows>([&](auto i) KERNPROOF_INLINE_LAMBDA {
        constexpr int kRow = i % Rows, kVector = i / Rows;
        F32& sum = partial[kRow * kChains + kVector % kChains];
        sum = multiply_add(load(x + kRow * kStreamSpan<Rows> + k + kVector * kLanes), values[kVector], sum);
      });
    });
    unrolled<Rows * kChains>([&](auto i) KERNPROOF_INLINE_LAMBDA { sums[i / kChains] += partial[i]; });
  }

  // A row's sum over a group goes through scale_x(sum, row, index).
  template <int Rows, class ScaleX>
  KERNPROOF_INLINE void dot_scaled(int64_t n, int64_t start, int64_t count, const float* x, F32 (&sums)[Rows],
                                   ScaleX scale_x) const {
    constexpr int kVectors = kChunk / kLanes, kChains = Rows == 1 ? 4 : 2;
    constexpr int kStepChunks = std::max(64 / Codes::kChunkBytes, kChains / kVectors),
                  kStepBytes = kStepChunks * Codes::kChunkBytes;
    const Codes codes = weights;  // a copy that no store can alias stays in registers
    const int64_t size = codes.group_size, ahead = stream_lookahead(codes.matrix.stride(0));
    const char* bytes = codes.matrix.template at<char>(n) + bytes_of<Codes>(start);
    const char* const end = bytes + bytes_of<Codes>(count);
    int64_t index = start / size;
    for (const char* boundary = bytes + bytes_of<Codes>((index + 1) * size - start); bytes < end; ++index) {
      const auto group = codes.group(n, index);
      F32 partial[Rows * kChains] = {};
      auto add_chunk = [&](auto chunk) KERNPROOF_INLINE_LAMBDA {
        F32 values[kVectors];
        group.decode(bytes, values);
        unrolled<kVectors * Rows>([&](auto i) KERNPROOF_INLINE_LAMBDA {
          constexpr int kRow = i % Rows, kVector = i / Rows;
          F32& sum = partial[kRow * kChains + (chunk * kVectors + kVector) % kChains];
          sum = Arithmetic::accumulate(sum, load(x + kRow * kStreamSpan<Rows> + kVector * kLanes), values[kVector]);
        });
        bytes += Codes::kChunkBytes, x += kChunk;
      };
      const char* const stop = std::min(boundary, end);
      while (stop - bytes >= kStepBytes) {
        prefetch_bytes(bytes + ahead, kStepBytes);
        unrolled<kStepChunks>(add_chunk);
      }
      while (bytes < stop) {
        prefetch_bytes(bytes + ahead, 1);
        add_chunk(std::integral_constant<int, 0>());
      }
      boundary += bytes_of<Codes>(size);
      unrolled<Rows>([&](auto row) KERNPROOF_INLINE_LAMBDA {
        F32 sum = partial[row * kChains] + partial[row * kChains + 1];
        if constexpr (kChains == 4) sum += partial[2] + partial[3];
        sums[row] = multiply_add(scale_x(sum, row, index), group.scale, sums[row]);
      });
    }
  }
};

}  // namespace kernproof::gemm
