// The values of a `split` cache, whose tokens are the last axis, to and from a run for each token.
#pragma once

#include "vec/vec.h"

namespace kernproof {

template <bool kToCache, int kBytes>
KERNPROOF_INLINE void move_bytes(char* cache, char* run) {
  std::memcpy(kToCache ? cache : run, kToCache ? run : cache, kBytes);
}

// Transposes the square that each 128 bits of these vectors make.
template <int Count, int Rounds = std::countr_zero(unsigned(Count)), class V>
KERNPROOF_INLINE void transpose_squares(V (&rows)[Count]) {
  V mixed[Count];
  unrolled<Count>([&](auto i)
                      KERNPROOF_INLINE_LAMBDA { mixed[i] = interleave<i % 2>(rows[i / 2], rows[i / 2 + Count / 2]); });
  unrolled<Count>([&](auto i) KERNPROOF_INLINE_LAMBDA { rows[i] = mixed[i]; });
  if constexpr (Rounds > 1) transpose_squares<Count, Rounds - 1>(rows);
}

// Piece `Index` of a vector's 128-bit pieces.
template <int Index>
KERNPROOF_INLINE auto piece_of(I32 whole) {
  return __builtin_shufflevector(whole, whole, 4 * Index, 4 * Index + 1, 4 * Index + 2, 4 * Index + 3);
}

// `Count` lanes from pieces of 128 bits that are `step` bytes apart.
template <int Count = kLanes>
KERNPROOF_INLINE auto read_pieces(const char* from, int64_t step) {
  if constexpr (Count == 4) {
    return read_unaligned<Vector<int32_t, 4>>(from);
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
      return __builtin_shufflevector(read_pieces<Count / 2>(from, step),
                                     read_pieces<Count / 2>(from + Count / 8 * step, step), I...);
    }(std::make_integer_sequence<int, Count>());
  }
}

// Columns are `column_step` bytes apart in the cache, and tokens `token_step` in the runs, which are whole vectors.
// It leaves the last tokens that fill no 128 bits, and returns how many it has moved.
template <bool kToCache, class Element>
int64_t transpose_tokens(char* cache, int64_t column_step, char* runs, int64_t token_step, int64_t tokens,
                         int64_t columns) {
  constexpr int kSide = 16 / sizeof(Element), kPieces = kLanes / 4;
  using V = Vector<Element, kSide * kPieces>;
  tokens -= tokens % kSide;
  for (int64_t column = 0; column < columns; column += kSide * kPieces) {
    for (int64_t token = 0; token < tokens; token += kSide) {
      char* const in_cache = cache + column * column_step + token * sizeof(Element);
      char* const in_runs = runs + token * token_step + column * sizeof(Element);
      V rows[kSide];
      unrolled<kSide>([&](auto i) KERNPROOF_INLINE_LAMBDA {
        if constexpr (kToCache) rows[i] = read_unaligned<V>(in_runs + i * token_step);
        if constexpr (!kToCache) rows[i] = V(read_pieces(in_cache + i * column_step, kSide * column_step));
      });
      transpose_squares(rows);
      if constexpr (kToCache) {
        char* to = in_cache;
        unrolled<kSide * kPieces>([&](auto i) KERNPROOF_INLINE_LAMBDA {
          write_unaligned(to, piece_of<i / kSide>(I32(rows[i % kSide])));
          to += column_step;
        });
      } else {
        unrolled<kSide>([&](auto i) KERNPROOF_INLINE_LAMBDA { write_unaligned(in_runs + i * token_step, rows[i]); });
      }
    }
  }
  return tokens;
}

}  // namespace kernproof
