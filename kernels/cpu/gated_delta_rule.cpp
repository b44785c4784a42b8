// gated_delta_rule, token by token. The columns of a state are independent, so a narrow tile of them stays in the
// first-level cache for some tokens, and each token takes one pass over it. A token's bits do not depend on how its
// prompt was cut into calls.
#include <cmath>

#include "export.h"
#include "parallel.h"
#include "recurrent.h"

namespace kernproof {
namespace {

constexpr int kVectors = kRegisters == 32 ? 4 : 2;
constexpr int64_t kColumns = kVectors * kLanes;
constexpr int64_t kTokens = 16;
constexpr float kNormEps = 1e-6f;

struct Row {
  F32 part[kVectors];
};

struct Rule {
  Tensor q, k, v, g, beta, states, output;
  float scale;
  bool normalize;
};

// state = decay * state + outer(k, update). Gives q . state, and leaves next_k . state in `recalled`.
template <bool kHasNext>
KERNPROOF_INLINE Row step(Row* state, int64_t rows, float decay, const float* k, const Row update, const float* q,
                          const float* next_k, Row& recalled) {
  Row output = {}, next = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < rows; ++i) {
    const F32 key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
    for (int j = 0; j < kVectors; ++j) {
      const F32 own = state[i].part[j] = multiply_add(key, update.part[j], state[i].part[j] * decay);
      output.part[j] = multiply_add(query, own, output.part[j]);
      if (kHasNext) next.part[j] = multiply_add(next_key, own, next.part[j]);
    }
  }
  recalled = next;
  return output;
}

// One thread's scratch. T is the type of the tokens, and S that of the states.
template <class T, class S>
class Head {
 public:
  explicit Head(const Rule& call)
      : call_(call),
        rows_(call.q.size(2)),
        columns_(call.v.size(2)),
        tiles_(ceil_div(columns_, kColumns)),
        padded_(ceil_div(rows_, kLanes) * kLanes),
        state_(tiles_ * rows_),
        recalled_(tiles_),
        queries_(kTokens * padded_),
        keys_((kTokens + 1) * padded_),
        values_(kTokens * tiles_) {}

  // Meanwhile it fetches the state at `ahead`.
  void run(const Sequence& sequence, int64_t head, const S* ahead) {
    S* const stored = call_.states.at<S>(sequence.slot, head);
    for (int64_t done = 0; done < sequence.count; done += kTokens) {
      const int64_t count = std::min(sequence.count - done, kTokens);
      const bool is_last = done + count == sequence.count;
      take_tokens(sequence.first + done, count, !is_last, head);
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        Row* const state = &state_[sequence.count > kTokens ? tile * rows_ : 0];
        if (done == 0) recalled_[tile] = take_state(sequence.has_state ? stored : nullptr, tile, state, ahead);
        for (int64_t t = 0; t < count; ++t) {
          Row &value = values_[t * tiles_ + tile], &recalled = recalled_[tile], update;
          for (int j = 0; j < kVectors; ++j)
            update.part[j] = betas_[t] * multiply_add(splat(-decays_[t]), recalled.part[j], value.part[j]);
          const float *q = queries_.at(t * padded_), *k = keys_.at(t * padded_);
          value = is_last && t + 1 == count ? step<false>(state, rows_, decays_[t], k, update, q, k, recalled)
                                            : step<true>(state, rows_, decays_[t], k, update, q, k + padded_, recalled);
        }
        if (is_last) put_state(state, tile, stored, ahead);
      }
      for (int64_t t = 0; t < count; ++t) {
        write_floats(floats(&values_[t * tiles_]), call_.output.at<T>(sequence.first + done + t, head),
                     call_.output.stride(2), columns_);
      }
    }
  }

 private:
  static float* floats(Row* rows) { return reinterpret_cast<float*>(rows); }

  void take_vector(const Tensor& tensor, int64_t token, int64_t head, float factor, float* to) {
    read_floats(tensor.at<T>(token, head), tensor.stride(2), to, rows_);
    if (call_.normalize) {
      F32 squares = {};
      for (int64_t i = 0; i < padded_; i += kLanes) squares = multiply_add(load(to + i), load(to + i), squares);
      factor /= std::sqrt(reduce_add(squares) + kNormEps);
    }
    for (int64_t i = 0; i < padded_; i += kLanes) store(to + i, load(to + i) * factor);
    std::fill(to + rows_, to + padded_, 0.0f);  // which a NaN would have spoiled for the next token
  }

  void take_tokens(int64_t first, int64_t count, bool has_next, int64_t head) {
    const int64_t key_head = head / (call_.v.size(1) / call_.q.size(1));
    for (int64_t t = 0; t < count + has_next; ++t)
      take_vector(call_.k, first + t, key_head, 1.0f, keys_.at(t * padded_));
    for (int64_t t = 0; t < count; ++t) {
      take_vector(call_.q, first + t, key_head, call_.scale, queries_.at(t * padded_));
      values_[(t + 1) * tiles_ - 1] = {};
      read_floats(call_.v.at<T>(first + t, head), call_.v.stride(2), floats(&values_[t * tiles_]), columns_);
      decays_[t] = std::exp(*call_.g.at<float>(first + t, head));
      betas_[t] = call_.beta.dtype == DType::kFloat32 ? *call_.beta.at<float>(first + t, head)
                                                      : to_float(*call_.beta.at<T>(first + t, head));
    }
  }

  bool is_whole(int64_t tile) const { return call_.states.stride(3) == 1 && (tile + 1) * kColumns <= columns_; }

  // Gives the first key . state. It fetches the first half of the tile's share of `ahead`, and `put_state` the second.
  Row take_state(const S* stored, int64_t tile, Row* state, const S* ahead) {
    const int64_t row_step = call_.states.stride(2), step = call_.states.stride(3), rows = rows_;
    const float* k = keys_.at();
    Row recalled = {};
    if (!stored || !is_whole(tile)) std::fill_n(state, rows, Row{});
    if (!stored) return recalled;
    stored += tile * kColumns * step;
    if (!is_whole(tile)) {
      for (int64_t i = 0; i < rows; ++i) {
        read_floats(stored + i * row_step, step, floats(state + i), std::min(columns_ - tile * kColumns, kColumns));
        for (int j = 0; j < kVectors; ++j)
          recalled.part[j] = multiply_add(splat(k[i]), state[i].part[j], recalled.part[j]);
      }
      return recalled;
    }
    for (int64_t i = 0; i < rows; ++i, stored += row_step) {
      prefetch_bytes(ahead, sizeof(S) * kColumns / 2, (2 * tile * rows + i) * sizeof(S) * kColumns / 2);
      for (int j = 0; j < kVectors; ++j) {
        const F32 own = state[i].part[j] = load(stored + j * kLanes);
        recalled.part[j] = multiply_add(splat(k[i]), own, recalled.part[j]);
      }
    }
    return recalled;
  }

  void put_state(Row* state, int64_t tile, S* stored, const S* ahead) {
    const int64_t row_step = call_.states.stride(2), step = call_.states.stride(3), rows = rows_;
    stored += tile * kColumns * step;
    if (!is_whole(tile)) {
      for (int64_t i = 0; i < rows; ++i)
        write_floats(floats(state + i), stored + i * row_step, step, std::min(columns_ - tile * kColumns, kColumns));
      return;
    }
    for (int64_t i = 0; i < rows; ++i, stored += row_step) {
      prefetch_bytes(ahead, sizeof(S) * kColumns / 2, ((2 * tile + 1) * rows + i) * sizeof(S) * kColumns / 2);
      for (int j = 0; j < kVectors; j += 2) store_two(stored + j * kLanes, state[i].part[j], state[i].part[j + 1]);
    }
  }

  const Rule& call_;
  const int64_t rows_, columns_, tiles_, padded_;
  std::vector<Row> state_, recalled_;
  Floats queries_, keys_;
  std::vector<Row> values_;  // and then the outputs
  float decays_[kTokens], betas_[kTokens];
};

template <class T, class S>
void run(const Rule& call, const std::vector<Sequence>& sequences) {
  const int64_t heads = call.v.size(1), items = sequences.size() * heads;
  const double each = double(call.q.size(2)) * double(call.v.size(2)) * double(call.v.size(0) / sequences.size());
  share_out(items, int64_t(std::min(each, 1e15)), [&](Work work) {
    Head<T, S> head(call);
    while (work.take(1)) {
      const int64_t item = work.begin, next = (item + 1) % items;
      head.run(sequences[item / heads], item % heads, call.states.at<S>(sequences[next / heads].slot, next % heads));
    }
  });
}

void gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor states, Tensor slots,
                      Tensor query_start_loc, std::optional<float> scale, bool normalize,
                      std::optional<Tensor> has_initial_state, Tensor output) {
  if (v.size(1) == 0 || v.size(2) == 0) return;
  const Rule call = {
      q, k, v, g, beta, states, output, scale.value_or(1 / std::sqrt(std::max(double(q.size(2)), 1.0))), normalize};
  with_float_type(q.dtype, [&]<class T> {
    auto pad = [&](int64_t row) {
      for (int64_t head = 0; head < v.size(1); ++head)
        for (int64_t column = 0; column < v.size(2); ++column) *output.at<T>(row, head, column) = T{};
    };
    for (int64_t row = 0; q.size(2) == 0 && row < v.size(0); ++row) pad(row);
    const auto sequences = live_sequences(slots, query_start_loc, has_initial_state, v.size(0), pad);
    if (sequences.empty() || q.size(2) == 0) return;
    states.dtype == DType::kFloat32 ? run<T, float>(call, sequences) : run<T, T>(call, sequences);
  });
}

}  // namespace

KERNPROOF_EXPORT(gated_delta_rule)

}  // namespace kernproof
