// repack_int4.
#include "export.h"
#include "flow.h"
#include "gemm/tile.h"
#include "parallel.h"

namespace kernproof {
namespace {

using gemm::transpose;

// A thread works on kRows rows of the result at a time: 64 bytes of a row of AWQ's, so whole cache lines.
constexpr int kRows = 128;
constexpr int kAwqNibbles[8] = {0, 4, 1, 5, 2, 6, 3, 7};

// Lanes past the end of either axis are 0.
KERNPROOF_INLINE I32 load_words(const Tensor& packed, int64_t row, int64_t column) {
  if (row >= packed.size(0)) return I32{};
  const int32_t* const from = packed.at<int32_t>(row, column);
  const int64_t count = packed.size(1) - column, stride = packed.stride(1);
  if (stride == 1 && count >= kLanes) return load(from);
  int32_t words[kLanes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) words[i] = from[i * stride];
  return load(words);
}

// In every lane, nibble j of word i trades places with nibble i of word j.
template <int Step = 4>
KERNPROOF_INLINE void transpose_nibbles(U32 (&words)[8]) {
  constexpr uint32_t kLower = Step == 4 ? 0x0000FFFF : Step == 2 ? 0x00FF00FF : 0x0F0F0F0F;
  unrolled<8>([&](auto i) KERNPROOF_INLINE_LAMBDA {
    if constexpr ((i & Step) == 0) {
      const U32 difference = ((words[i] >> 4 * Step) ^ words[i + Step]) & kLower;
      words[i] ^= difference << 4 * Step;
      words[i + Step] ^= difference;
    }
  });
  if constexpr (Step > 1) transpose_nibbles<Step / 2>(words);
}

// Each reader puts `rows` rows from `first` on into `to`, `stride` words apart. It may fill up all kRows x stride.
void read_gptq(const Tensor& packed, int64_t first, int64_t rows, int32_t* to, int64_t stride) {
  for (int64_t word = 0; word < packed.size(0); word += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      I32 square[kLanes];
      if (packed.stride(1) == 1 && word + kLanes <= packed.size(0) && row + kLanes <= rows) {
        const int32_t* const from = packed.at<int32_t>(word, first + row);
        const int64_t step = packed.stride(0);
        unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA {
          square[i] = load(from + i * step), prefetch_bytes(from + i * step, 1, kLanes * step * sizeof(int32_t));
        });
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = load_words(packed, word + i, first + row);
      }
      transpose(square);
      unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA { store(to + (row + i) * stride + word, square[i]); });
    }
  }
}

void read_awq(const Tensor& packed, int64_t first, int64_t rows, int32_t* to, int64_t stride) {
  for (int64_t word = 0; 8 * word < packed.size(0); word += kLanes) {
    for (int64_t row = 0; row < rows; row += 8 * kLanes) {
      I32 squares[8][kLanes];
      for (int i = 0; i < kLanes; ++i) {
        U32 words[8];
        unrolled<8>([&](auto k) KERNPROOF_INLINE_LAMBDA {
          words[k] = U32(load_words(packed, 8 * (word + i) + k, (first + row) / 8));
        });
        transpose_nibbles(words);
        unrolled<8>([&](auto n) KERNPROOF_INLINE_LAMBDA { squares[n][i] = I32(words[kAwqNibbles[n]]); });
      }
      for (int n = 0; n < 8; ++n) {
        transpose(squares[n]);
        for (int i = 0; i < kLanes; ++i) store(to + (row + 8 * i + n) * stride + word, squares[n][i]);
      }
    }
  }
}

void read_compressed_tensors(const Tensor& packed, int64_t first, int64_t rows, int32_t* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t word = 0; word < packed.size(1); word += kLanes) {
      store(to + row * stride + word, load_words(packed, first + row, word));
    }
  }
}

void write_row(const uint8_t* pairs, const std::optional<Tensor>& perm, const Tensor& weight, int64_t row) {
  uint8_t* const to = weight.at<uint8_t>(row);
  const int64_t count = weight.size(1), stride = weight.stride(1);
  if (perm) {
    const Tensor order = *perm;
    auto code = [&](uint64_t k) { return pairs[k / 2] >> k % 2 * 4 & 15; };
    for (int64_t i = 0; i < count; ++i) to[i * stride] = code(order.index(2 * i)) | code(order.index(2 * i + 1)) << 4;
  } else if (stride == 1) {
    std::memcpy(to, pairs, count);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = pairs[i];
  }
}

void repack_int4(Tensor packed, std::string_view source, std::optional<Tensor> perm, Tensor weight) {
  const int64_t rows = weight.size(0), bytes = weight.size(1);
  if (bytes == 0) return;
  const auto read = source == "gptq" ? read_gptq : source == "awq" ? read_awq : read_compressed_tensors;
  const int64_t stride = ceil_div(bytes, 64) * 16 + 16;  // the extra line keeps rows out of each other's cache sets
  parallel_for(ceil_div(rows, kRows), kRows * bytes, [&](int64_t begin, int64_t end) {
    const auto block = std::make_unique_for_overwrite<I32[]>(kRows * stride / kLanes);
    int32_t* const words = reinterpret_cast<int32_t*>(block.get());
    for (int64_t first = begin * kRows; first < std::min(end * kRows, rows); first += kRows) {
      const int64_t count = std::min<int64_t>(kRows, rows - first);
      read(packed, first, count, words, stride);
      for (int64_t row = 0; row < count; ++row) {
        write_row(reinterpret_cast<const uint8_t*>(words + row * stride), perm, weight, first + row);
      }
    }
  });
}

}  // namespace

KERNPROOF_EXPORT(repack_int4)

}  // namespace kernproof
