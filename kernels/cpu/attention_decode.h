// Attention for a few rows a head, where reading the cache is the cost. A vector runs along D, and keys and values
// are used where they lie. All of a task's heads go through a tile of tokens before the next, so memory is read in
// order.
#pragma once

#include <array>

#include "attention_task.h"
#include "two_vectors.h"

namespace kernproof::decode {

// Tokens often lie a power of two apart, so more of them would evict each other from the first-level cache.
constexpr int kTile = std::max(16, 2 * kLanes);

// Every lane gets the maximum of those a multiple of kRows away.
template <int kRows>
KERNPROOF_INLINE F32 max_by_row(F32 x) {
  if constexpr (kRows == kLanes) {
    return x;
  } else {
    return max_by_row<2 * kRows>(max(x, shuffle<[](int lane) { return lane ^ kRows; }>(x, x)));
  }
}

// One head's keys or values in a tile, and memory to fetch meanwhile.
template <class T>
struct Tile {
  const T* rows[kTile];
  const char* ahead[kTile];
  uint64_t ahead_bits;  // of an element
  int64_t width;
};

// The loops below take a cache of bfloat16 as this type to multiply it in pairs.
struct Paired : BFloat16 {};

// The cells of 2 * kLanes elements. bfloat16 gives its even ones and then its odd ones, and so must queries and sums.
KERNPROOF_INLINE std::array<F32, 1> load_cells(const Paired* from) { return {read_unaligned<F32>(from)}; }
template <class T>
KERNPROOF_INLINE std::array<F32, 2> load_cells(const T* from) {
  const auto [first, second] = read_two<kPrefersPairs<T>>(from);
  return {first, second};
}

#if defined(KERNPROOF_BFLOAT16_DOT)
template <class T>
using Arithmetic = std::conditional_t<std::is_same_v<T, Paired>, gemm::BFloat16Pairs, gemm::Floats>;
#else
template <class T>
using Arithmetic = gemm::Floats;
#endif

// scores[token * kRows + row], for whole vectors of them.
template <int kRows, class T>
KERNPROOF_INLINE void score(const float* queries, const Tile<T>& keys, int count, int64_t width, F32* scores) {
  constexpr int kKeys = kLanes / kRows, kPerCell = Arithmetic<T>::kPerCell;
  constexpr int kHeld = kRows == 1 ? 1 : kKeys;  // keys in registers at a time
  for (int first = 0; first < count; first += kKeys) {
    F32 sums[kLanes];
    unrolled<kLanes>([&](auto i) KERNPROOF_INLINE_LAMBDA { sums[i] = F32{}; });
    for (int64_t i = 0, ahead = 0; i < width; i += kTwo, ahead += kTwo / 8 * keys.ahead_bits) {
      unrolled<kKeys / kHeld>([&](auto part) KERNPROOF_INLINE_LAMBDA {
        std::array<F32, 2 / kPerCell> cells[kHeld];
        unrolled<kHeld>([&](auto key) KERNPROOF_INLINE_LAMBDA {
          prefetch_bytes(keys.ahead[first + part * kHeld + key], kTwo * sizeof(T), ahead);
          cells[key] = load_cells(keys.rows[first + part * kHeld + key] + i);
        });
        unrolled<2 / kPerCell * kRows>([&](auto each) KERNPROOF_INLINE_LAMBDA {
          constexpr int kVector = each / kRows, kRow = each % kRows;
          F32 factor = load(queries + kRow * width + i / kPerCell + kVector * kLanes);
          keep_in_register(factor);  // or each key would load it again
          unrolled<kHeld>([&](auto key) KERNPROOF_INLINE_LAMBDA {
            F32& sum = sums[(part * kHeld + key) * kRows + kRow];
            sum = Arithmetic<T>::accumulate(sum, factor, cells[key][kVector]);
            pin(sum);
          });
        });
      });
    }
    *scores++ = reduce_each(sums, std::plus());
  }
}

// Where a sum of paired values is kept: interleaving two tokens is cheapest within each 128 bits.
constexpr int paired_place(int column) {
  return column / 32 * 32 + column / 4 % 2 * 16 + column % 32 / 8 * 4 + column % 4;
}

// sums = sums * rescale + weights . values, for kVectors vectors from column `start`. A pair of weights is of two
// tokens that are a vector of scores apart.
template <int kRows, int kVectors, class T>
KERNPROOF_INLINE void accumulate(const float* weights, const Tile<T>& values, int count, int64_t start, int64_t width,
                                 F32 rescale, float* sums) {
  constexpr int kKeys = kLanes / kRows, kPerCell = Arithmetic<T>::kPerCell;
  F32 held[kRows * kVectors];
  auto sum_at = [&](int i) { return sums + i / kVectors * width + start + i % kVectors * kLanes; };
  unrolled<kRows * kVectors>([&](auto i)
                                 KERNPROOF_INLINE_LAMBDA { held[i] = load(sum_at(i)) * rescale[i / kVectors]; });
  const int64_t offset = start * values.ahead_bits / 8;
  for (int cell = 0; cell < count / kPerCell; ++cell) {
    const int token = kPerCell == 1 ? cell : cell + (cell & -kKeys);
    F32 v[kVectors];
    for (int i = 0; i < kPerCell; ++i) {
      prefetch_bytes(values.ahead[token + i * kKeys] + offset, kVectors * kLanes * sizeof(T));
    }
    unrolled<kVectors / 2>([&](auto i) KERNPROOF_INLINE_LAMBDA {
      const int64_t column = start + i * kTwo;
      if constexpr (kPerCell == 1) {
        const auto cells = load_cells(values.rows[token] + column);
        v[2 * i] = cells[0], v[2 * i + 1] = cells[1];
      } else {
        const U16 a = read_unaligned<U16>(values.rows[token] + column);
        const U16 b = read_unaligned<U16>(values.rows[token + kKeys] + column);
        v[2 * i] = F32(interleave<0>(a, b)), v[2 * i + 1] = F32(interleave<1>(a, b));
      }
    });
    unrolled<kRows * kVectors>([&](auto i) KERNPROOF_INLINE_LAMBDA {
      held[i] = Arithmetic<T>::accumulate(held[i], splat(weights[cell * kRows + i / kVectors]), v[i % kVectors]);
    });
  }
  unrolled<kRows * kVectors>([&](auto i) KERNPROOF_INLINE_LAMBDA { store(sum_at(i), held[i]); });
}

// The online softmax of kRows rows. Lane i belongs to row i % kRows.
struct Softmax {
  F32 top = splat(kLowest), total = {};
  Shaping shaping;
};

// One tile for kRows rows. Lane i of `first` and `end` bounds the tokens of the tile that row i % kRows sees.
template <int kRows, class T>
__attribute__((noinline)) void attend_tile(const float* queries, const Tile<T>& keys, const Tile<T>& values, int count,
                                           int32_t first_token, float scale, float boost, I32 first, I32 end,
                                           Softmax& softmax, float* sums) {
  constexpr int kKeys = kLanes / kRows;
  constexpr bool kPaired = std::is_same_v<T, Paired>;
  if (kPaired) count = round_up(count, 2 * kKeys);  // with the last token again, hidden
  F32 scores[kTile / kKeys];
  score<kRows>(queries, keys, count, keys.width, scores);

  const int vectors = ceil_div(count, kKeys);
  I32 token = kLaneNumbers / kRows;
  F32 top = softmax.top;
  for (int i = 0; i < vectors; ++i) scores[i] *= scale;
  softmax.shaping.apply(scores, 1, vectors, token + first_token, kKeys);
  for (int i = 0; i < vectors; ++i, token += kKeys) {
    scores[i] = (token >= first) & (token < end) ? scores[i] : splat(kHidden);
    top = max(scores[i], top);
  }
  top = max_by_row<kRows>(top);
  const F32 rescale = boosted_exp(softmax.top - top, 0);
  F32 total = {};
  for (int i = 0; i < vectors; ++i) total += scores[i] = boosted_exp(scores[i] - top, boost);
  softmax.top = top, softmax.total = multiply_add(softmax.total, rescale, total);
  for (int i = 0; kPaired && i < vectors; i += 2) scores[i / 2] = pair_weights(scores[i], scores[i + 1]);

  const float* weights = reinterpret_cast<const float*>(scores);
  const int64_t width = values.width;
  int64_t start = 0;
  if constexpr (kRows < 4 || kRegisters == 32) {
    for (; start + 4 * kLanes <= width; start += 4 * kLanes) {
      accumulate<kRows, 4>(weights, values, count, start, width, rescale, sums);
    }
  }
  for (; start < width; start += 2 * kLanes) accumulate<kRows, 2>(weights, values, count, start, width, rescale, sums);
}

// How a cache's heads reach the loops above.
enum class Route { kInPlace, kFp8AsHalf, kDequantized };

// Feeds the tiles of one side of the cache.
template <class T>
class Reader {
 public:
  Reader(const Attention& call, const Pages& pages, Route route, int64_t width)
      : call_(call),
        pages_(pages),
        route_(route),
        width_(width),
        staged_(route == Route::kInPlace ? 0 : kTile * width) {
    if (route == Route::kDequantized) scratch_ = pages.scratch();
    tile_.ahead_bits = pages.is_dense() ? 8 * pages.bytes / pages.width : 0;
    tile_.width = width;
  }

  // What the numbers in a tile are still to be multiplied by.
  float factor(int64_t head) const {
    if (route_ != Route::kFp8AsHalf) return 1.0f;
    return pages_.static_scale(head) * (pages_.stored == Stored::kE4M3 ? kE4M3OverHalf : 1.0f);
  }

  // Moves on to the tile at `slots`, which are followed by those of the next one.
  void advance(const Slot* slots) {
    slots_ = slots;
    for (int i = 0; i < 2 * kTile; ++i) tokens_[i] = pages_.data.at(slots[i]);
  }

  const Tile<T>& read(const Task& task, int64_t index, int count) {
    const int64_t head = task.first_head + index, step = pages_.data.head;
    // Each head fetches its share of the next tile, and together they go through it in the order of its addresses.
    if (step > pages_.data.place) {
      for (int i = 0; i < kTile; ++i) tile_.ahead[i] = tokens_[kTile + i] + head * step;
    } else {
      for (int64_t i = 0, token = index * kTile / task.heads, other = index * kTile % task.heads; i < kTile; ++i) {
        tile_.ahead[i] = tokens_[kTile + token] + (task.first_head + other) * step;
        if (++other == task.heads) other = 0, ++token;
      }
    }
    if (route_ == Route::kInPlace) {
      for (int i = 0; i < kTile; ++i) tile_.rows[i] = reinterpret_cast<const T*>(tokens_[i] + head * step);
      return tile_;
    }
    T* staged = reinterpret_cast<T*>(staged_.at());
    for (int i = 0; i < kTile; ++i) tile_.rows[i] = staged + i * width_;
    for (int i = 0; i < count; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        fp8_to_half(reinterpret_cast<const int8_t*>(tokens_[i] + head * step), staged + i * width_, width_,
                    pages_.stored == Stored::kE5M2);
      } else if constexpr (std::is_same_v<T, float>) {
        call_.read_token(pages_, {slots_[i].block, slots_[i].place, head}, staged + i * width_, scratch_.data());
      }
    }
    return tile_;
  }

 private:
  const Attention& call_;
  const Pages& pages_;
  const Route route_;
  const int64_t width_;
  Floats staged_;
  std::vector<char> scratch_;
  const Slot* slots_ = nullptr;
  const char* tokens_[2 * kTile];
  Tile<T> tile_;
};

// Gives the heads that it has left to be done without the boost.
template <class T>
std::vector<int64_t> attend_as(const Attention& call, const Task& task, Route route, float boost) {
  constexpr bool kPaired = std::is_same_v<T, Paired>;
  std::vector<int64_t> left;
  const int bundle = task.rows == 1 ? 1 : 4;  // rows that share each load of a key or value
  const auto attend_bundle = bundle == 1 ? attend_tile<1, T> : attend_tile<4, T>;
  const int64_t width = round_up(call.key_width, 2 * kLanes), value_width = round_up(call.value_width, 2 * kLanes);
  const int64_t rows = round_up(task.rows, bundle), bundles = rows / bundle;
  Floats queries(task.heads * rows * width), sums(task.heads * rows * value_width);
  std::vector<Softmax> softmaxes(task.heads * bundles);
  for (int64_t head = 0; head < task.heads; ++head) {
    for (int64_t row = 0; row < task.rows; ++row) {
      call.read_query(task, task.first_head + head, row, queries.at((head * rows + row) * width));
    }
    for (int64_t i = 0; i < bundles; ++i) {
      softmaxes[head * bundles + i].shaping = call.shaping(task, task.first_head + head, i * bundle, bundle);
    }
    for (int64_t i = 0; kPrefersPairs<T> && i < rows * width; i += kTwo) {
      float* const two = queries.at(head * rows * width + i);
      write_two<false>(two, load_pairs(two), Whole());
    }
    if (!kPaired) continue;
    // A NaN in the sums stays, and so marks the head.
    if (!are_moderate(queries.at(head * rows * width), rows * width)) *sums.at(head * rows * value_width) = NAN;
    for (int64_t row = head * rows; row < (head + 1) * rows; ++row) {
      for (int64_t i = 0; i < width / 2; i += kLanes) {
        const auto [even, odd] = load_pairs(queries.at(row * width + 2 * i));
        store(queries.at(row * width + i), pair_up(even, odd));
      }
    }
  }
  Range seen[2 * kLanes];
  for (int64_t row = 0; row < rows; ++row) seen[row] = call.seen(task, row);

  Reader<T> keys(call, call.keys, route, width), values(call, call.values, route, value_width);
  const Range all = call.seen(task);
  for (int64_t start = all.first; start < all.end; start += kTile) {
    Slot slots[2 * kTile];
    const int located = std::min<int64_t>(all.end - start, 2 * kTile), count = std::min(located, kTile);
    call.locate(task, start, located, slots);
    std::fill(slots + located, slots + 2 * kTile, slots[located - 1]);
    keys.advance(slots), values.advance(slots);
    I32 first[kLanes / 2], end[kLanes / 2];
    for (int64_t i = 0; i < bundles; ++i) {
      first[i] = end[i] = I32{};
      for (int row = 0; row < bundle; ++row) {
        const I32 is_row = (kLaneNumbers & (bundle - 1)) == row;
        first[i] |= is_row & within_tile(seen[i * bundle + row].first, start);
        end[i] |= is_row & within_tile(seen[i * bundle + row].end, start);
      }
    }
    for (int64_t head = 0, at = 0; head < task.heads; ++head) {
      const Tile<T>&key_tile = keys.read(task, head, count), &value_tile = values.read(task, head, count);
      const float scale = call.scale * keys.factor(task.first_head + head);
      for (int64_t i = 0; i < bundles; ++i, ++at) {
        attend_bundle(queries.at(at * bundle * width), key_tile, value_tile, count, int32_t(start), scale, boost,
                      first[i], end[i], softmaxes[at], sums.at(at * bundle * value_width));
      }
    }
  }

  for (int64_t head = 0; head < task.heads; ++head) {
    if (boost && !are_finite(sums.at(head * rows * value_width), rows * value_width)) {
      left.push_back(task.first_head + head);
      continue;
    }
    for (int64_t row = 0; row < task.rows; ++row) {
      float* const sum = sums.at((head * rows + row) * value_width);
      for (int64_t i = 0; kPrefersPairs<T> && i < value_width; i += kTwo)
        store_pairs(sum + i, read_two<false>(sum + i));
      for (int64_t i = 0; kPaired && i < value_width; i += 2 * kLanes) {
        const F32 a = load(sum + i), b = load(sum + i + kLanes);
        store(sum + i, shuffle<[](int lane) { return paired_place(lane) % (2 * kLanes); }>(a, b));
        store(sum + i + kLanes, shuffle<[](int lane) { return paired_place(kLanes + lane) % (2 * kLanes); }>(a, b));
      }
      const Softmax& softmax = softmaxes[(head * rows + row) / bundle];
      float total = 0;
      for (int lane = row % bundle; lane < kLanes; lane += bundle) total += softmax.total[lane];
      call.write_output(task, task.first_head + head, row, sum, total, softmax.top[row % bundle], boost,
                        values.factor(task.first_head + head));
    }
  }
  return left;
}

template <class T>
void attend(const Attention& call, const Task& task, Route route) {
  auto boosted = attend_as<T>;
#if defined(KERNPROOF_BFLOAT16_DOT)
  if (std::is_same_v<T, BFloat16> && has_bfloat16_dot() && call.can_pair()) boosted = attend_as<Paired>;
#endif
  for (Task one = task; const int64_t head : boosted(call, task, route, kBoost)) {
    one.first_head = head, one.heads = 1;
    attend_as<T>(call, one, route, 0);
  }
}

// For fewer than 2 * kLanes rows.
inline void attend(const Attention& call, const Task& task) {
  if (call.keys.is_dense() && call.values.is_dense() && call.has_whole_vectors() && !call.is_mixed) {
    switch (call.keys.stored) {
      case Stored::kFloat32: return attend<float>(call, task, Route::kInPlace);
      case Stored::kHalf: return attend<Half>(call, task, Route::kInPlace);
      case Stored::kBFloat16: return attend<BFloat16>(call, task, Route::kInPlace);
      case Stored::kE4M3:
      case Stored::kE5M2:
        if (!call.keys.own_scales.base) return attend<Half>(call, task, Route::kFp8AsHalf);
        break;
      default: break;
    }
  }
  attend<float>(call, task, Route::kDequantized);
}

}  // namespace kernproof::decode
