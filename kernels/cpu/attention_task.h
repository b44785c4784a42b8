// What the two paths of paged_attention and mla_attention share.
#pragma once

#include <cmath>
#include <limits>

#include "bfloat16_dot.h"
#include "floats.h"
#include "gemm/arithmetic.h"
#include "kv_pages.h"
#include "pairs.h"
#include "vec/exp.h"

namespace kernproof {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
// Where a running maximum starts. It is finite, so that a row whose keys are all hidden so far has weights of 0.
constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr int64_t round_up(int64_t count, int64_t to) { return ceil_div(count, to) * to; }

// Weights are 2^32 too large, and so is their total. Otherwise, beside one key that scores far above the rest, their
// products with the values would be subnormal: slow in float32, and flushed by the bfloat16 dot product. A head whose
// sums then overflow, or whose queries are not moderate, is done again in float32 without the boost.
constexpr float kBoost = 32;

// x = e^x * 2^boost, for x <= 0. Where e^x is below 2^-126 it is 0.
template <int N>
KERNPROOF_INLINE void boosted_exp(F32 (&x)[N], float boost) {
  I32 is_lost[N];
  for (int i = 0; i < N; ++i) is_lost[i] = x[i] < -87.3366f, x[i] = F32(I32(x[i]) & ~is_lost[i]);
  biased_exp(x, splat(127.0f + boost));
  for (int i = 0; i < N; ++i) x[i] = F32(I32(x[i]) & ~is_lost[i]);
}

KERNPROOF_INLINE F32 boosted_exp(F32 x, float boost) {
  F32 one[] = {x};
  boosted_exp(one, boost);
  return one[0];
}

// Ties round up. A NaN here came from arithmetic or from a bfloat16, so its low bits carry nothing into its exponent.
KERNPROOF_INLINE F32 pair_weights(F32 low, F32 high) {
  return pair_up(F32(U32(low) + 0x8000), F32(U32(high) + 0x8000));
}

// Whether these are zero or so near to 1 that neither they nor a subnormal key's share of a score is lost.
inline bool are_moderate(const float* queries, int64_t count) {
  I32 extreme = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 size = abs(load(queries + i));
    extreme |= ~((size == 0.0f) | ((size >= 0x1p-126f) & (size <= 0x1p56f)));
  }
  return !lane_bits(extreme);
}

inline bool are_finite(const float* sums, int64_t count) {
  I32 beyond = {};
  for (int64_t i = 0; i < count; i += kLanes) beyond |= I32(abs(load(sums + i))) >= 0x7F800000;
  return !lane_bits(beyond);
}

// x = cap * tanh(x / cap).
template <int N>
KERNPROOF_INLINE void soft_cap(F32 (&x)[N], float cap) {
  const float steepness = -2 / cap;
  F32 e[N];
  for (int i = 0; i < N; ++i) e[i] = abs(x[i]) * steepness;
  exp_without_overflow(e);
  for (int i = 0; i < N; ++i) x[i] = F32(U32((1.0f - e[i]) / (1.0f + e[i]) * cap) | (U32(x[i]) & 0x80000000u));
}

// What happens to scaled scores before the softmax. Each lane has its row's slope, and its row's own position.
struct Shaping {
  float cap = 0;
  bool has_slopes = false;
  F32 slope = {};
  I32 position = {};

  // Scores lie `stride` vectors apart. The first is of the tokens `token`, and each next one `step` tokens on.
  KERNPROOF_INLINE void apply(F32* scores, int stride, int count, I32 token, int step) const {
    for (int i = 0; cap && i < count; i += 4) {
      F32 four[4];
      for (int j = 0; j < 4; ++j) four[j] = scores[std::min(i + j, count - 1) * stride];
      soft_cap(four, cap);
      for (int j = 0; j < 4; ++j) scores[std::min(i + j, count - 1) * stride] = four[j];
    }
    for (int i = 0; has_slopes && i < count; ++i, token += step) {
      scores[i * stride] = multiply_add(slope, to_floats(token - position), scores[i * stride]);
    }
  }
};

// One thread's share at a time: some rows of one sequence, for some KV heads. Row r of a KV head is query r / group,
// and the (r % group)-th query head of those that share it.
struct Task {
  int64_t sequence, length;
  int64_t first_query, queries;
  int64_t first_row, rows;
  int64_t first_head, heads;
  const int64_t* listed = nullptr;  // the positions of its `length` tokens, where they are not the sequence's first
};

// The tokens from `first` up to `end`.
struct Range {
  int64_t first, end;
};

constexpr int64_t kUnlimited = int64_t(1) << 62;

struct Attention {
  Tensor query, output, block_table;
  Pages keys, values;
  int64_t key_width, value_width, group;
  float scale;
  bool causal = true;
  int64_t window = kUnlimited, chunk = kUnlimited;
  float cap = 0;
  std::optional<Tensor> slopes = {}, sinks = {}, lse = {}, token_indices = {};
  bool is_latent = false;  // a value is the start of its key
  bool is_mixed = false;   // fp8_ds_mla, whose `keys` and `values` are only bytes

  // What a row of the task sees. Rows past its last count as that one.
  Range seen(const Task& task, int64_t row) const {
    if (!causal) return {0, task.length};
    const int64_t own = position(task, row);
    return {std::max({own + 1 - window, own / chunk * chunk, int64_t(0)}), std::max<int64_t>(own + 1, 0)};
  }

  int64_t position(const Task& task, int64_t row) const {
    return task.length - task.queries + (task.first_row + std::min(row, task.rows - 1)) / group;
  }

  // Lane i gets the row `first` + i % `rows`.
  Shaping shaping(const Task& task, int64_t head, int64_t first, int rows) const {
    Shaping made = {cap, slopes.has_value()};
    for (int lane = 0; slopes && lane < kLanes; ++lane) {
      made.slope[lane] = *slopes->at<float>(query_head(task, head, first + lane % rows));
      made.position[lane] = int32_t(position(task, first + lane % rows));
    }
    return made;
  }

  bool has_whole_vectors() const { return key_width % (2 * kLanes) == 0 && value_width % (2 * kLanes) == 0; }

  Range seen(const Task& task) const { return {seen(task, 0).first, seen(task, task.rows).end}; }

#if defined(KERNPROOF_BFLOAT16_DOT)
  bool can_pair() const {
    return query.dtype == DType::kBFloat16 && keys.stored == Stored::kBFloat16 && has_whole_vectors() &&
           std::abs(scale) <= 0x1p20f;
  }
#endif

  // The slots of `count` tokens, at head 0.
  void locate(const Task& task, int64_t token, int64_t count, Slot* slots) const {
    if (task.listed) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t position = task.listed[token + i];
        slots[i] = {block_table.index(task.sequence, position / keys.size), position % keys.size, 0};
      }
      return;
    }
    int64_t column = token / keys.size, place = token % keys.size;
    for (int64_t i = 0; i < count; ++i) {
      slots[i] = {block_table.index(task.sequence, column), place, 0};
      if (++place == keys.size) place = 0, ++column;
    }
  }

  // One head of `keys` or `values`, dequantized.
  void read_token(const Pages& pages, Slot slot, float* to, char* scratch) const {
    if (!is_mixed) return read_head(pages, slot, to, scratch);
    constexpr int kGroup = 128;
    const char *codes = pages.fetch(slot, scratch), *scales = codes + value_width;
    for (int64_t i = 0; i < value_width; i += 2 * kLanes) {
      const float scale = read_unaligned<float>(scales + i / kGroup * sizeof(float));
      F32 first, second;
      widen_halves(load_fp8_as_half(reinterpret_cast<const int8_t*>(codes) + i, false), first, second);
      store(to + i, first * kE4M3OverHalf * scale), store(to + i + kLanes, second * kE4M3OverHalf * scale);
    }
    const char* rotary = scales + value_width / kGroup * sizeof(float);
    for (int64_t i = 0; &pages == &keys && i < key_width - value_width; ++i) {  // which need not be aligned
      to[value_width + i] = std::bit_cast<float>(uint32_t(read_unaligned<uint16_t>(rotary + 2 * i)) << 16);
    }
  }

  void read_query(const Task& task, int64_t head, int64_t row, float* to) const {
    with_float_type(query.dtype, [&]<class T> {
      Staging<T> staging(key_width, query.stride(2));
      cast_run(staging.read(row_of<T>(query, task, head, row), key_width), to, key_width);
    });
  }

  // Writes sums / total * factor. The total is of weights e^(score - top) * 2^boost.
  void write_output(const Task& task, int64_t head, int64_t row, const float* sums, float total, float top, float boost,
                    float factor) const {
    if (sinks || lse) {
      double log_total = task.length ? top + std::log(std::ldexp(double(total), -int(boost))) : kHidden;
      float sink = kHidden;
      if (sinks)
        with_float_type(sinks->dtype, [&]<class T> { sink = to_float(*sinks->at<T>(query_head(task, head, row))); });
      if (sink != kHidden) {
        factor /= 1 + std::exp(sink - log_total);
        log_total = std::max<double>(log_total, sink) + std::log1p(std::exp(-std::abs(sink - log_total)));
      }
      if (lse) *row_of<float>(*lse, task, head, row) = float(log_total);
    }
    with_float_type(output.dtype, [&]<class T> {
      Staging<T> staging(value_width, output.stride(2));
      T* to = row_of<T>(output, task, head, row);
      const float inverse = task.length ? 1.0f / total : 0.0f;
      convert_run(sums, staging.writable(to), value_width,
                  [&](F32 x) KERNPROOF_INLINE_LAMBDA { return x * inverse * factor; });
      staging.commit(to, value_width);
    });
  }

 private:
  int64_t query_head(const Task& task, int64_t head, int64_t row) const {
    return head * group + (task.first_row + row) % group;
  }

  template <class T>
  T* row_of(const Tensor& tensor, const Task& task, int64_t head, int64_t row) const {
    return tensor.at<T>(task.first_query + (task.first_row + row) / group, query_head(task, head, row));
  }
};

// A range as seen from a tile that starts at `start`, small enough for a lane.
KERNPROOF_INLINE int32_t within_tile(int64_t token, int64_t start) {
  return int32_t(std::clamp<int64_t>(token - start, 0, 1 << 20));
}

}  // namespace kernproof
