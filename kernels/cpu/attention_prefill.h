// Attention for many rows a head, where arithmetic is the cost. A vector runs along the rows, so both products
// broadcast elements of the cache as they come, and the softmax needs no sum across lanes.
#pragma once

#include <optional>

#include "attention_task.h"
#include "gemm/tile.h"

namespace kernproof::prefill {

constexpr int kPanel = 2 * kLanes;           // rows
constexpr int kStep = kLanes == 16 ? 8 : 6;  // keys or columns, whose sums fill the registers
constexpr int kTile = 96;
constexpr int kMostRows = 256;

struct Panel {
  F32 half[2];
};

// sums[j] += scalars[j * across + i * along] * panels[i], over i.
template <class Arithmetic>
KERNPROOF_INLINE void multiply(const float* scalars, int64_t across, int64_t along, const Panel* panels, int64_t count,
                               Panel (&sums)[kStep]) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i, scalars += along) {
    const F32 low = panels[i].half[0], high = panels[i].half[1];
#pragma GCC unroll 8
    for (int j = 0; j < kStep; ++j) {
      const F32 scalar = splat(scalars[j * across]);
      sums[j].half[0] = Arithmetic::accumulate(sums[j].half[0], scalar, low);
      sums[j].half[1] = Arithmetic::accumulate(sums[j].half[1], scalar, high);
    }
  }
}

// The online softmax of a panel of rows.
struct Rows {
  Panel top = {splat(kLowest), splat(kLowest)}, total = {};
  Range seen[kPanel];
  Shaping shaping[2];

  // Turns the scores of `count` tokens from `start` into weights, and gives the factor for the sums so far.
  // Zeros follow them, up to a multiple of four.
  KERNPROOF_INLINE Panel weigh(Panel* scores, int64_t start, int count, float boost) {
    Panel rescale;
    for (int h = 0; h < 2; ++h) {
      shaping[h].apply(&scores[0].half[h], 2, count, I32{} + int32_t(start), 1);
      if (start < seen[kPanel - 1].first || start + count > seen[0].end) {
        I32 first = {}, end = {};
        for (int lane = 0; lane < kLanes; ++lane) {
          first[lane] = within_tile(seen[h * kLanes + lane].first, start);
          end[lane] = within_tile(seen[h * kLanes + lane].end, start);
        }
        for (int i = 0; i < count; ++i)
          scores[i].half[h] = (first <= i) & (end > i) ? scores[i].half[h] : splat(kHidden);
      }
      F32 highest = top.half[h], sum = {};
      for (int i = 0; i < count; ++i) highest = max(scores[i].half[h], highest);
      for (int i = count; i % 4; ++i) scores[i].half[h] = splat(kHidden);
      for (int i = 0; i < count; i += 4) {
        F32 four[4];
        for (int j = 0; j < 4; ++j) four[j] = scores[i + j].half[h] - highest;
        boosted_exp(four, boost);
        for (int j = 0; j < 4; ++j) scores[i + j].half[h] = four[j];
        sum += (four[0] + four[1]) + (four[2] + four[3]);
      }
      rescale.half[h] = boosted_exp(top.half[h] - highest, 0);
      total.half[h] = multiply_add(total.half[h], rescale.half[h], sum);
      top.half[h] = highest;
    }
    return rescale;
  }
};

// Some tokens' keys and values, and how a head's are weighed.
struct Tokens {
  const float *keys, *values;
  int64_t start;
  int count;
  int64_t width, value_width, padded;  // of a key, of a value, and from one row to the next
  float scale, boost;
};

KERNPROOF_INLINE void pair_up_weights(Panel* scores, int count) {
  for (int i = 0; i < count; i += 2) {
    for (int h = 0; h < 2; ++h) scores[i / 2].half[h] = pair_weights(scores[i].half[h], scores[i + 1].half[h]);
  }
}

// For one panel.
template <class Arithmetic>
__attribute__((noinline)) void attend_tile(const Panel* queries, const Tokens tokens, Rows& rows, Panel* sums) {
  constexpr int kPerCell = Arithmetic::kPerCell;
  const auto [keys, values, start, count, width, value_width, padded, scale, boost] = tokens;
  Panel scores[kTile];
  for (int first = 0; first < count; first += kStep) {
    Panel held[kStep] = {};
    multiply<Arithmetic>(keys + first * padded, padded, 1, queries, width / kPerCell, held);
    for (int j = 0; j < kStep; ++j) scores[first + j] = {held[j].half[0] * scale, held[j].half[1] * scale};
  }
  const Panel rescale = rows.weigh(scores, start, count, boost);
  if (kPerCell == 2) pair_up_weights(scores, count);
  for (int64_t first = 0; first < value_width; first += kStep) {
    Panel held[kStep];
    for (int j = 0; j < kStep; ++j) {
      for (int h = 0; h < 2; ++h) held[j].half[h] = sums[first + j].half[h] * rescale.half[h];
    }
    multiply<Arithmetic>(values + first, 1, kPerCell * padded, scores, ceil_div(count, kPerCell), held);
    for (int j = 0; j < kStep; ++j) {
      for (int h = 0; h < 2; ++h) sums[first + j].half[h] = held[j].half[h];
    }
  }
}

// AMX takes tokens and columns this many at a time.
constexpr int kAmxStep = 32;

#if defined(KERNPROOF_AMX)
// AMX wants the values of a column side by side, and reads whole tiles of them.
class OnAmx {
 public:
  explicit OnAmx(int64_t width) : columns_(width * kPairs) {}

  // Every other row of `values` holds two tokens.
  void take_values(const float* values, int count, int64_t width, int64_t padded) {
    for (int pair = 0; 2 * pair < count; pair += kLanes) {
      for (int64_t column = 0; column < width; column += kLanes) {
        F32 square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load(values + 2 * (pair + i) * padded + column);
        gemm::transpose(square);
        for (int i = 0; i < kLanes; ++i) store(columns_.at((column + i) * kPairs + pair), square[i]);
      }
    }
  }

  // As `attend_tile`, for tokens that are `skipped` into those taken.
  void attend_tile(const Panel* queries, const Tokens& tokens, int skipped, Rows& rows, Panel* sums) {
    constexpr auto multiply = amx::multiply_block<amx::Cells::kBFloat16, 2>;
    constexpr int64_t kPanelBytes = sizeof(Panel), kHalfBytes = sizeof(F32), kColumnBytes = kPairs * sizeof(float);
    const int64_t key_bytes = tokens.padded * sizeof(float), pairs = ceil_div(tokens.count, 2);
    Panel scores[kTile];
    for (int first = 0; first < tokens.count; first += kAmxStep) {
      multiply({tokens.keys + first * tokens.padded, key_bytes, amx::kRows * key_bytes},
               {queries, kPanelBytes, kHalfBytes}, tokens.width / 2, {scores + first, kPanelBytes, kHalfBytes}, false);
    }
    for (int i = 0; i < tokens.count; ++i) scores[i].half[0] *= tokens.scale, scores[i].half[1] *= tokens.scale;
    const Panel rescale = rows.weigh(scores, tokens.start, tokens.count, tokens.boost);
    pair_up_weights(scores, tokens.count);
    std::fill(scores + pairs, scores + round_up(pairs, kLanes), Panel{});
    for (int64_t i = 0; i < tokens.value_width; ++i)
      sums[i].half[0] *= rescale.half[0], sums[i].half[1] *= rescale.half[1];
    for (int64_t first = 0; first < tokens.value_width; first += kAmxStep) {
      multiply({columns_.at(first * kPairs + skipped / 2), kColumnBytes, amx::kRows * kColumnBytes},
               {scores, kPanelBytes, kHalfBytes}, round_up(pairs, kLanes), {sums + first, kPanelBytes, kHalfBytes},
               true);
    }
  }

 private:
  static constexpr int kPairs = kTile / 2 + kLanes;

  amx::Session session_;
  Floats columns_;
};
#endif

// low[i] = the pair of low[i] and high[i].
inline void pair_runs(float* low, const float* high, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(low + i, pair_up(load(low + i), load(high + i)));
}

// For one head. In pairs, a cell holds the columns i and i + D/2 of a query or a key, or two tokens' values. With a
// boost it may give up, having written nothing.
template <class Arithmetic>
bool attend_by(const Attention& call, const Task& task, float boost) {
  constexpr bool kPaired = Arithmetic::kPerCell == 2;
  const int64_t width = call.key_width, value_width = call.value_width, widest = std::max(width, value_width);
  const int64_t padded = round_up(widest + 1, kLanes == 16 ? 16 : kStep), panels = ceil_div(task.rows, kPanel);
  const Range all = call.seen(task);
  const int64_t held_tokens = std::min<int64_t>(kTile, all.end - all.first) + (kPaired ? kAmxStep : kStep);
  std::vector<Panel> queries(panels * padded), sums(panels * padded);
  std::vector<Rows> rows(panels);
  const bool reads_values = kPaired || !call.is_latent;
  Floats keys(held_tokens * padded), own_values(reads_values ? held_tokens * padded : 0), one_row(widest);
  Floats& values = reads_values ? own_values : keys;
  std::vector<char> scratch = (value_width > width ? call.values : call.keys).scratch();
#if defined(KERNPROOF_AMX)
  std::optional<OnAmx> on_amx;
  if (gemm::is_on_amx<Arithmetic>()) on_amx.emplace(value_width);
#endif
  auto lane = [&](std::vector<Panel>& matrix, int64_t row, int64_t column) -> float& {
    return reinterpret_cast<float*>(&matrix[row / kPanel * padded + column])[row % kPanel];
  };
  for (int64_t row = 0; row < panels * kPanel; ++row) rows[row / kPanel].seen[row % kPanel] = call.seen(task, row);
  for (int64_t half = 0; half < 2 * panels; ++half) {
    rows[half / 2].shaping[half % 2] = call.shaping(task, task.first_head, half * kLanes, kLanes);
  }
  for (int64_t row = 0; row < task.rows; ++row) {
    call.read_query(task, task.first_head, row, one_row.at());
    if (kPaired && !are_moderate(one_row.at(), width)) return false;
    if (kPaired) pair_runs(one_row.at(), one_row.at(width / 2), width / 2);
    for (int64_t i = 0; i < width / Arithmetic::kPerCell; ++i) lane(queries, row, i) = *one_row.at(i);
  }

  for (int64_t start = all.first; start < all.end; start += kTile) {
    const int count = std::min<int64_t>(all.end - start, kTile);
    Slot slots[kTile];
    call.locate(task, start, count, slots);
    for (int i = 0; i < count; ++i) {
      if (const int next = i + 8; next < count && call.keys.is_dense()) {
        const Slot slot = {slots[next].block, slots[next].place, task.first_head};
        prefetch_bytes(call.keys.data.at(slot), call.keys.bytes);
        if (!call.is_latent) prefetch_bytes(call.values.data.at(slot), call.values.bytes);
      }
      slots[i].head = task.first_head;
      call.read_token(call.keys, slots[i], keys.at(i * padded), scratch.data());
      if (reads_values) call.read_token(call.values, slots[i], values.at(i * padded), scratch.data());
      if (kPaired) pair_runs(keys.at(i * padded), keys.at(i * padded + width / 2), width / 2);
    }
    for (int i = 0; kPaired && i < count; i += 2) {
      pair_runs(values.at(i * padded), values.at(std::min(i + 1, count - 1) * padded), value_width);
    }
#if defined(KERNPROOF_AMX)
    if (on_amx) on_amx->take_values(values.at(), count, value_width, padded);
#endif
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int first = within_tile(rows[panel].seen[0].first, start) & -Arithmetic::kPerCell;
      const int end = std::min(within_tile(rows[panel].seen[kPanel - 1].end, start), count);
      if (first >= end) continue;
      const Tokens tokens = {keys.at(first * padded),
                             values.at(first * padded),
                             start + first,
                             end - first,
                             width,
                             value_width,
                             padded,
                             call.scale,
                             boost};
#if defined(KERNPROOF_AMX)
      if (on_amx) {
        on_amx->attend_tile(&queries[panel * padded], tokens, first, rows[panel], &sums[panel * padded]);
        continue;
      }
#endif
      attend_tile<Arithmetic>(&queries[panel * padded], tokens, rows[panel], &sums[panel * padded]);
    }
  }

  if (boost && !are_finite(&lane(sums, 0, 0), panels * padded * kPanel)) return false;
  for (int64_t row = 0; row < task.rows; ++row) {
    for (int64_t i = 0; i < value_width; ++i) *one_row.at(i) = lane(sums, row, i);
    auto own = [&](const Panel& panel) { return panel.half[row % kPanel / kLanes][row % kLanes]; };
    call.write_output(task, task.first_head, row, one_row.at(), own(rows[row / kPanel].total),
                      own(rows[row / kPanel].top), boost, 1.0f);
  }
  return true;
}

inline void attend(const Attention& call, const Task& task) {
  auto boosted = attend_by<gemm::Floats>;
#if defined(KERNPROOF_BFLOAT16_DOT)
  if ((has_bfloat16_dot() || uses(Path::kAmx)) && call.can_pair()) boosted = attend_by<gemm::BFloat16Pairs>;
#endif
  if (!boosted(call, task, kBoost)) attend_by<gemm::Floats>(call, task, 0);
}

}  // namespace kernproof::prefill
