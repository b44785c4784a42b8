// causal_conv1d. A vector runs along the channels, and a block of them goes through a sequence with its last inputs
// in a ring of float32 rows. A token's bits do not depend on how its prompt was cut into calls.
#include "activations.h"
#include "export.h"
#include "parallel.h"
#include "recurrent.h"

namespace kernproof {
namespace {

constexpr int64_t kBlock = 1024;  // channels
constexpr int kAtOnce = 4;        // vectors
constexpr int64_t kStep = kAtOnce * kLanes;

// Lane i of the result is element From(i) of all these vectors.
template <int N, auto From>
KERNPROOF_INLINE F32 pick(const F32 (&vectors)[N]) {
  F32 picked = shuffle<[](int i) { return From(i) % kLanes; }>(vectors[0], vectors[0]);
  unrolled<N - 1>([&](auto n) KERNPROOF_INLINE_LAMBDA {
    constexpr int kVector = decltype(n)::value + 1;
    picked = shuffle<[](int i) { return From(i) / kLanes == kVector ? kLanes + From(i) % kLanes : i; }>(
        picked, vectors[kVector]);
  });
  return picked;
}

// `pick` of every third element from kStart on. Those lie in different lanes, so two blends and one shuffle do.
template <int kStart>
KERNPROOF_INLINE F32 every_third(const F32 (&vectors)[3]) {
  F32 blended = shuffle<[](int i) { return (i + kLanes) % 3 == kStart ? i + kLanes : i; }>(vectors[0], vectors[1]);
  blended = shuffle<[](int i) { return (i + 2 * kLanes) % 3 == kStart ? i + kLanes : i; }>(blended, vectors[2]);
  keep_in_register(blended);  // or gcc joins the three again
  return shuffle<[](int i) { return (3 * i + kStart) % kLanes; }>(blended, blended);
}

// A block of channels with N numbers each, as weights and states have them, and N rows of those channels.
template <class T>
struct Taps {
  T* first;
  int64_t channel_step, tap_step, taps, channels;

  void to_rows(float* const* rows) const {
    const int64_t done = with_few_taps([&]<int N>(int64_t c) KERNPROOF_INLINE_LAMBDA {
      F32 mixed[N];
      unrolled<N>([&](auto n) KERNPROOF_INLINE_LAMBDA { mixed[n] = load(first + c * N + n * kLanes); });
      unrolled<N>([&](auto n) KERNPROOF_INLINE_LAMBDA {
        store(rows[n] + c, pick<N, [](int i) { return i * N + decltype(n)::value; }>(mixed));
      });
    });
    for (int64_t n = 0; n < taps; ++n)
      read_floats(first + done * channel_step + n * tap_step, channel_step, rows[n] + done, channels - done);
  }

  void from_rows(float* const* rows) const {
    const int64_t done = with_few_taps([&]<int N>(int64_t c) KERNPROOF_INLINE_LAMBDA {
      F32 apart[N];
      unrolled<N>([&](auto n) KERNPROOF_INLINE_LAMBDA { apart[n] = load(rows[n] + c); });
      unrolled<N>([&](auto n) KERNPROOF_INLINE_LAMBDA {
        constexpr int kStart = decltype(n)::value * kLanes;
        store(first + c * N + kStart,
              pick<N, [](int i) { return (kStart + i) % N * kLanes + (kStart + i) / N; }>(apart));
      });
    });
    for (int64_t n = 0; n < taps; ++n)
      write_floats(rows[n] + done, first + done * channel_step + n * tap_step, channel_step, channels - done);
  }

  // Calls body<taps>(channel) for whole vectors of channels, if they are dense. Gives the channels that are done.
  template <class Body>
  KERNPROOF_INLINE int64_t with_few_taps(Body&& body) const {
    int64_t c = 0;
    unrolled<3>([&](auto n) KERNPROOF_INLINE_LAMBDA {
      constexpr int kTaps = n + 2;
      if (taps != kTaps || channel_step != kTaps || tap_step != 1) return;
      for (const int64_t end = channels; c + kLanes <= end; c += kLanes) body.template operator()<kTaps>(c);
    });
    return c;
  }
};

// The block of [C, taps] that starts at `first`, in a tensor whose last two axes are those.
template <class Use>
void with_taps(const Tensor& tensor, int64_t offset, int64_t first, int64_t channels, Use&& use) {
  const int axis = tensor.rank - 2;
  with_float_type(tensor.dtype, [&]<class T> {
    T* start = tensor.at<T>() + offset + first * tensor.stride(axis);
    use(Taps<T>{start, tensor.stride(axis), tensor.stride(axis + 1), tensor.size(axis + 1), channels});
  });
}

// One token of whole steps of channels. `ring` has its earlier inputs, and then room for its own. kTaps may be 0 for
// any.
template <int kTaps, class T>
void convolve(const T* x, T* y, int64_t channels, float* const* ring, const float* weights, int64_t taps, bool has_silu,
              Flow flow) {
  if (kTaps) taps = kTaps;
  float* held[kTaps + 1];
  if (kTaps) std::copy_n(ring, kTaps, held), ring = held;
  for (int64_t c = 0; c < channels; c += kStep, weights += (taps + 1) * kStep) {
    F32 sums[kAtOnce];
    flow.fetch(x + c, kStep * sizeof(T));
    for (int j = 0; j < kAtOnce; ++j) sums[j] = load(weights + taps * kStep + j * kLanes);
#pragma GCC unroll 3
    for (int64_t n = 0; n < taps - 1; ++n) {
      for (int j = 0; j < kAtOnce; ++j) {
        sums[j] = multiply_add(load(ring[n] + c + j * kLanes), load(weights + n * kStep + j * kLanes), sums[j]);
      }
    }
    for (int j = 0; j < kAtOnce; ++j) {
      const F32 own = load(x + c + j * kLanes);
      store(ring[taps - 1] + c + j * kLanes, own);
      sums[j] = multiply_add(own, load(weights + (taps - 1) * kStep + j * kLanes), sums[j]);
    }
    if (has_silu) Logistic<kSilu>::apply(sums);
    for (int j = 0; j < kAtOnce; j += 2) store_two(y + c + j * kLanes, sums[j], sums[j + 1], flow);
  }
}

// One token in bfloat16, with four taps, on a dense state where it lies. Three words hold an even channel's inputs and
// then an odd one's, so the even channels are one vector and the odd ones the next, in `weights` too.
void decode(const BFloat16* x, BFloat16* y, BFloat16* state, int64_t channels, const float* weights, bool has_silu,
            int64_t ahead, const BFloat16* next_x) {
  auto low = [](F32 words) KERNPROOF_INLINE_LAMBDA { return F32(U32(words) << 16); };
  auto high = [](F32 words) KERNPROOF_INLINE_LAMBDA { return F32(U32(words) & 0xFFFF0000); };
  F32 all_sums[kBlock / kLanes];  // in one loop, each step would wait for its own activation
  for (int64_t c = 0; c < channels; c += kStep, weights += 5 * kStep) {
    F32* const sums = all_sums + c / kLanes;
    prefetch_for_writing(y + c, kStep * sizeof(BFloat16));
    prefetch_bytes(state + 3 * c, 3 * kStep * sizeof(BFloat16), ahead);
    unrolled<kAtOnce / 2>([&](int pair) KERNPROOF_INLINE_LAMBDA {
      BFloat16* const kept = state + 3 * (c + 2 * pair * kLanes);
      const F32 own = read_unaligned<F32>(x + c + 2 * pair * kLanes);
      F32 words[3], apart[3];
      unrolled<3>([&](int n) KERNPROOF_INLINE_LAMBDA { words[n] = read_unaligned<F32>(kept + 2 * n * kLanes); });
      unrolled<3>([&](auto n) KERNPROOF_INLINE_LAMBDA { apart[n] = every_third<n>(words); });
      const F32 inputs[2][4] = {{low(apart[0]), high(apart[0]), low(apart[1]), low(own)},
                                {high(apart[1]), low(apart[2]), high(apart[2]), high(own)}};
      unrolled<2>([&](int odd) KERNPROOF_INLINE_LAMBDA {
        const float* taps = weights + (2 * pair + odd) * kLanes;
        F32 sum = load(taps + 4 * kStep);
        unrolled<4>([&](int n)
                        KERNPROOF_INLINE_LAMBDA { sum = multiply_add(inputs[odd][n], load(taps + n * kStep), sum); });
        sums[2 * pair + odd] = sum;
      });
      // The new state is the old one from its second input on, with the token's own in every third place.
      const U32 last = U32(words[2]);
      const U32 moved[] = {read_unaligned<U32>(kept + 1), read_unaligned<U32>(kept + 2 * kLanes + 1),
                           last >> 16 | shuffle<[](int i) { return (i + 1) % kLanes; }>(last, last) << 16};
      unrolled<3>([&](auto n) KERNPROOF_INLINE_LAMBDA {
        constexpr int kFirst = decltype(n)::value * kLanes;
        const U32 spread = U32(shuffle<[](int i) { return (kFirst + i) / 3; }>(own, own));
        const U32 is_own = shuffle<[](int i) { return (kFirst + i) % 3; }>(U32{0, 0xFFFF, 0xFFFF0000}, U32{});
        write_unaligned(kept + 2 * kFirst, (moved[n] & ~is_own) | (spread & is_own));
      });
    });
  }
  for (int64_t c = 0; c < channels; c += kStep) {
    F32 sums[kAtOnce];
    prefetch_bytes(next_x + c, kStep * sizeof(BFloat16));
    for (int j = 0; j < kAtOnce; ++j) sums[j] = all_sums[c / kLanes + j];
    if (has_silu) Logistic<kSilu>::apply(sums);
    for (int j = 0; j < kAtOnce; j += 2) store_pairs(y + c + j * kLanes, {sums[j], sums[j + 1]});
  }
}

struct Convolution {
  Tensor x, weight, states, y;
  std::optional<Tensor> bias;
  bool has_silu;

  bool suits_decode() const {
    const bool is_dense = x.stride(1) == 1 && y.stride(1) == 1 && states.stride(1) == 3 && states.stride(2) == 1;
    return is_dense && weight.size(1) == 4 && weight.dtype == x.dtype && states.dtype == x.dtype &&
           (!bias || bias->dtype == x.dtype);
  }
};

// One thread's rows.
template <class T>
class Block {
 public:
  explicit Block(const Convolution& call)
      : call_(call),
        taps_(call.weight.size(1)),
        room_(ceil_div(std::min(call.x.size(1), kBlock), kStep) * kStep),
        rows_(taps_ * (room_ + kLanes)),
        weights_((taps_ + 1) * room_),
        paired_weights_(call.suits_decode() ? 5 * room_ : 0),
        staged_(2 * room_) {
    for (int64_t n = 0; n < taps_; ++n) ring_.push_back(rows_.at(n * (room_ + kLanes)));
  }

  void run(int64_t first, const Sequence& sequence, const Sequence& next) {
    if (first != first_) take_weights(first);
    const int64_t state = sequence.slot * call_.states.stride(0);
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (sequence.count == 1 && sequence.has_state && channels_ % kStep == 0 && call_.suits_decode()) {
        const int64_t ahead = (next.slot - sequence.slot) * call_.states.stride(0) * int64_t(sizeof(T));
        return decode(call_.x.at<T>(sequence.first, first), call_.y.at<T>(sequence.first, first),
                      call_.states.at<T>(sequence.slot, first), channels_, paired_weights_.at(), call_.has_silu, ahead,
                      call_.x.at<T>(next.first, first));
      }
    }
    for (int64_t n = 0; !sequence.has_state && n < taps_; ++n) std::fill_n(ring_[n], room_, 0.0f);
    if (sequence.has_state)
      with_taps(call_.states, state, first, channels_, [&](auto taps) { taps.to_rows(ring_.data()); });
    if (call_.states.stride(1) == taps_ - 1) {
      const int64_t bytes = (taps_ - 1) * call_.states.itemsize;
      prefetch_for_writing(
          call_.states.bytes + next.slot * call_.states.stride(0) * call_.states.itemsize + first * bytes,
          channels_ * bytes);
    }

    const int64_t x_step = call_.x.stride(1), y_step = call_.y.stride(1);
    const bool is_direct = x_step == 1 && y_step == 1 && channels_ % kStep == 0;
    const Flow flow = {call_.x.stride(0) * int64_t(sizeof(T)), is_direct && is_worth_streaming(call_.x, call_.y)};
    const auto token = taps_ == 4 ? convolve<4, T> : convolve<0, T>;
    for (int64_t row = sequence.first; row < sequence.first + sequence.count; ++row) {
      T *x = call_.x.at<T>(row, first), *y = call_.y.at<T>(row, first);
      T *from = is_direct ? x : staged_.data(), *to = is_direct ? y : staged_.data() + room_;
      for (int64_t c = 0; !is_direct && c < channels_; ++c) from[c] = x[c * x_step];
      token(from, to, channels_, ring_.data(), weights_.at(), taps_, call_.has_silu, flow);
      for (int64_t c = 0; !is_direct && c < channels_; ++c) y[c * y_step] = to[c];
      std::ranges::rotate(ring_, ring_.begin() + 1);
    }
    with_taps(call_.states, state, first, channels_, [&](auto taps) { taps.from_rows(ring_.data()); });
  }

 private:
  // For each step of channels: every tap's weights, and then the bias.
  void take_weights(int64_t first) {
    first_ = first, channels_ = std::min(call_.x.size(1) - first, kBlock);
    auto place = [&](const float* row, int64_t n) {
      for (int64_t c = 0, end = call_.suits_decode() ? channels_ : 0; c < end; c += 2 * kLanes) {
        const auto [even, odd] = load_pairs(row + c);
        store_two(paired_weights_.at(c / kStep * 5 * kStep + n * kStep + c % kStep), even, odd);
      }
      for (int64_t c = 0; c < channels_; c += kStep)
        std::copy_n(row + c, kStep, weights_.at(c * (taps_ + 1) + n * kStep));
    };
    with_taps(call_.weight, 0, first, channels_, [&](auto taps) { taps.to_rows(ring_.data()); });
    for (int64_t n = 0; n < taps_; ++n) place(ring_[n], n);
    if (!call_.bias) return;
    with_float_type(call_.bias->dtype, [&]<class B> {
      read_floats(call_.bias->at<B>(first), call_.bias->stride(0), ring_[0], channels_);
    });
    place(ring_[0], taps_);
  }

  const Convolution& call_;
  const int64_t taps_, room_;
  Floats rows_, weights_, paired_weights_;
  std::vector<T> staged_;
  std::vector<float*> ring_;
  int64_t first_ = -1, channels_ = 0;
};

void causal_conv1d(Tensor x, Tensor weight, Tensor states, Tensor slots, Tensor query_start_loc,
                   std::optional<Tensor> bias, std::string_view activation, std::optional<Tensor> has_initial_state,
                   Tensor y) {
  const int64_t channels = x.size(1);
  if (channels == 0) return;
  const Convolution call = {x, weight, states, y, bias, activation == "silu"};
  with_float_type(x.dtype, [&]<class T> {
    const auto sequences = live_sequences(slots, query_start_loc, has_initial_state, x.size(0), [&](int64_t row) {
      for (int64_t c = 0; c < channels; ++c) *y.at<T>(row, c) = T{};
    });
    const int64_t count = sequences.size();
    if (count == 0) return;
    share_out(ceil_div(channels, kBlock) * count, std::min(channels, kBlock) * (x.size(0) / count + 3), [&](Work work) {
      Block<T> block(call);
      while (work.take(ceil_div(work.longest, 16))) {
        for (int64_t item = work.begin; item < work.end; ++item) {
          block.run(item / count * kBlock, sequences[item % count], sequences[(item + 1) % count]);
        }
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(causal_conv1d)

}  // namespace kernproof
