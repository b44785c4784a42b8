// Attention for a few rows a head, where reading the cache is the cost. A vector runs along D, and keys and values
// are used where they lie. All of a task's heads go through a tile of tokens before the next, so memory is read in
// order.
#pragma once

#include "attention_task.h"

namespace kernproof::decode {

constexpr int kTile = 32;

// Lane i of the result is the sum of vectors[i].
template <int kCount>
KERNPROOF_INLINE F32 sum_each(const F32* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kBit = kCount / 2;
    const F32 a = sum_each<kBit>(vectors), b = sum_each<kBit>(vectors + kBit);
    return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
      return __builtin_shufflevector(a, b, (I & kBit ? I + kLanes : I)...) +
             __builtin_shufflevector(a, b, (I & kBit ? (I ^ kBit) + kLanes : I ^ kBit)...);
    }(std::make_integer_sequence<int, kLanes>());
  }
}

// Every lane gets the maximum of those a multiple of kRows away.
template <int kRows>
KERNPROOF_INLINE F32 max_by_row(F32 x) {
  if constexpr (kRows == kLanes) {
    return x;
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) KERNPROOF_INLINE_LAMBDA {
      return max_by_row<2 * kRows>(max(x, __builtin_shufflevector(x, x, (I ^ kRows)...)));
    }(std::make_integer_sequence<int, kLanes>());
  }
}

// One head's keys or values in a tile, and memory to fetch meanwhile.
template <class T>
struct Tile {
  const T* rows[kTile];
  const char* ahead[kTile];
  int64_t ahead_bytes;
};

// scores[token * kRows + row], for whole vectors of them.
template <int kRows, class T>
KERNPROOF_INLINE void score(const float* queries, const Tile<T>& keys, int count, int64_t width, F32* scores) {
  constexpr int kKeys = kLanes / kRows;
  for (int first = 0; first < count; first += kKeys) {
    for (int key = 0; key < kKeys; ++key) prefetch_bytes(keys.ahead[first + key], keys.ahead_bytes);
    F32 sums[kLanes] = {};
    for (int64_t i = 0; i < width; i += kLanes) {
#pragma GCC unroll 16
      for (int key = 0; key < kKeys; ++key) {
        const F32 k = load(keys.rows[first + key] + i);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums[key * kRows + row] = multiply_add(load(queries + row * width + i), k, sums[key * kRows + row]);
        }
      }
    }
    *scores++ = sum_each<kLanes>(sums);
  }
}

// sums = sums * rescale + weights . values, for kVectors vectors from column `start`.
template <int kRows, int kVectors, class T>
KERNPROOF_INLINE void accumulate(const float* weights, const Tile<T>& values, int count, int64_t start, int64_t width,
                                 F32 rescale, float* sums) {
  F32 held[kRows][kVectors];
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kVectors; ++i) held[row][i] = load(sums + row * width + start + i * kLanes) * rescale[row];
  }
  const int64_t offset = start * values.ahead_bytes / width;
  for (int token = 0; token < count; ++token) {
    prefetch_bytes(values.ahead[token] + offset, kVectors * kLanes * sizeof(T));
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const F32 v = load(values.rows[token] + start + i * kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        held[row][i] = multiply_add(splat(weights[token * kRows + row]), v, held[row][i]);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kVectors; ++i) store(sums + row * width + start + i * kLanes, held[row][i]);
  }
}

// The online softmax of kRows rows. Lane i belongs to row i % kRows.
struct Softmax {
  F32 top = splat(kLowest), total = {};
};

// One tile for kRows rows. Lane i of `first` and `end` bounds the tokens of the tile that row i % kRows sees.
template <int kRows, class T>
__attribute__((noinline)) void attend_tile(const float* queries, const Tile<T>& keys, const Tile<T>& values, int count,
                                           int64_t width, float scale, I32 first, I32 end, Softmax& softmax,
                                           float* sums) {
  constexpr int kKeys = kLanes / kRows;
  F32 scores[kTile / kKeys];
  score<kRows>(queries, keys, count, width, scores);

  const int vectors = ceil_div(count, kKeys);
  I32 token = {};
  for (int lane = 0; lane < kLanes; ++lane) token[lane] = lane / kRows;
  F32 top = softmax.top;
  for (int i = 0; i < vectors; ++i, token += kKeys) {
    scores[i] = (token >= first) & (token < end) ? scores[i] * scale : splat(kHidden);
    top = max(scores[i], top);
  }
  top = max_by_row<kRows>(top);
  const F32 rescale = exp_without_overflow(softmax.top - top);
  F32 total = {};
  for (int i = 0; i < vectors; ++i) total += scores[i] = exp_without_overflow(scores[i] - top);
  softmax = {top, multiply_add(softmax.total, rescale, total)};

  const float* weights = reinterpret_cast<const float*>(scores);
  int64_t start = 0;
  if constexpr (kRows < 4 || kLanes == 16) {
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
  Reader(const Pages& pages, Route route, int64_t width)
      : pages_(pages), route_(route), width_(width), staged_(route == Route::kInPlace ? 0 : kTile * width) {
    if (route == Route::kDequantized) scratch_ = pages.scratch();
    tile_.ahead_bytes = pages.is_dense() ? pages.bytes : 0;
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
        read_head(pages_, {slots_[i].block, slots_[i].place, head}, staged + i * width_, scratch_.data());
      }
    }
    return tile_;
  }

 private:
  const Pages& pages_;
  const Route route_;
  const int64_t width_;
  Floats staged_;
  std::vector<char> scratch_;
  const Slot* slots_ = nullptr;
  const char* tokens_[2 * kTile];
  Tile<T> tile_;
};

template <class T>
void attend(const Attention& call, const Task& task, Route route) {
  const int bundle = task.rows == 1 ? 1 : 4;  // rows that share each load of a key or value
  const auto attend_bundle = bundle == 1 ? attend_tile<1, T> : attend_tile<4, T>;
  const int64_t width = round_up(call.keys.width, 2 * kLanes), rows = round_up(task.rows, bundle);
  Floats queries(task.heads * rows * width), sums(task.heads * rows * width);
  std::vector<Softmax> softmaxes(task.heads * rows / bundle);
  for (int64_t head = 0; head < task.heads; ++head) {
    for (int64_t row = 0; row < task.rows; ++row) {
      call.read_query(task, task.first_head + head, row, queries.at((head * rows + row) * width));
    }
  }
  Range seen[2 * kLanes];
  for (int64_t row = 0; row < rows; ++row) seen[row] = call.seen(task, row);

  Reader<T> keys(call.keys, route, width), values(call.values, route, width);
  const Range all = call.seen(task);
  for (int64_t start = all.first; start < all.end; start += kTile) {
    Slot slots[2 * kTile];
    const int located = std::min<int64_t>(all.end - start, 2 * kTile), count = std::min(located, kTile);
    call.locate(task, start, located, slots);
    std::fill(slots + located, slots + 2 * kTile, slots[located - 1]);
    keys.advance(slots), values.advance(slots);
    I32 first[kLanes / 2] = {}, end[kLanes / 2] = {};
    for (int64_t row = 0; row < rows; row += bundle) {
      for (int lane = 0; lane < kLanes; ++lane) {
        first[row / bundle][lane] = within_tile(seen[row + (lane & (bundle - 1))].first, start);
        end[row / bundle][lane] = within_tile(seen[row + (lane & (bundle - 1))].end, start);
      }
    }
    for (int64_t head = 0, at = 0; head < task.heads; ++head) {
      const Tile<T>&key_tile = keys.read(task, head, count), &value_tile = values.read(task, head, count);
      const float scale = call.scale * keys.factor(task.first_head + head);
      for (int64_t i = 0; i < rows / bundle; ++i, ++at) {
        attend_bundle(queries.at(at * bundle * width), key_tile, value_tile, count, width, scale, first[i], end[i],
                      softmaxes[at], sums.at(at * bundle * width));
      }
    }
  }

  for (int64_t head = 0; head < task.heads; ++head) {
    for (int64_t row = 0; row < task.rows; ++row) {
      float total = 0;
      for (int lane = row % bundle; lane < kLanes; lane += bundle)
        total += softmaxes[(head * rows + row) / bundle].total[lane];
      call.write_output(task, task.first_head + head, row, sums.at((head * rows + row) * width), total,
                        values.factor(task.first_head + head));
    }
  }
}

// For fewer than 2 * kLanes rows.
inline void attend(const Attention& call, const Task& task) {
  if (call.keys.is_dense() && call.values.is_dense() && call.keys.width % (2 * kLanes) == 0) {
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
