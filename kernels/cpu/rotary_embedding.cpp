// rotary_embedding. A token's cosines and sines are widened once, for all of its heads.
#include "export.h"
#include "parallel.h"
#include "two_vectors.h"

namespace kernproof {
namespace {

constexpr int64_t kAhead = 2048;  // bytes

// As read_two<Paired> would give them.
template <bool Paired, class C>
KERNPROOF_INLINE void widen(const C* from, float* to, int64_t length) {
  in_twos(length, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
    const Pairs two = read_two<Paired>(from + i, count);
    store(to + i, with_plain_nan(two.first)), store(to + i + kLanes, with_plain_nan(two.second));
  });
}

KERNPROOF_INLINE Pairs turned(F32 a, F32 b, F32 cos, F32 sin) {
  return {multiply_add(a, cos, -(b * sin)), multiply_add(b, cos, a * sin)};
}

template <bool Interleaved, class T>
KERNPROOF_INLINE void turn_head(T* head, const float* cos, const float* sin, int64_t half) {
  constexpr bool kPaired = kPrefersPairs<T>;
  in_twos(Interleaved ? 2 * half : half, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
    if constexpr (Interleaved) {
      const auto [a, b] = read_two<true>(head + i, count);
      write_two<true>(head + i, turned(a, b, load(cos + i / 2), load(sin + i / 2)), count);
    } else {
      const Pairs a = read_two<kPaired>(head + i, count), b = read_two<kPaired>(head + half + i, count);
      const Pairs one = turned(a.first, b.first, load(cos + i), load(sin + i));
      const Pairs other = turned(a.second, b.second, load(cos + i + kLanes), load(sin + i + kLanes));
      write_two<kPaired>(head + i, {one.first, other.first}, count);
      write_two<kPaired>(head + half + i, {one.second, other.second}, count);
    }
  });
}

template <bool Interleaved, class T>
KERNPROOF_INLINE void turn_heads(const Tensor& heads, int64_t token, Staging<T>& staging, const float* cos,
                                 const float* sin, int64_t half) {
  const int64_t count = heads.size(1), stride = heads.stride(1), next = heads.stride(0) * sizeof(T);
  // Heads a little further on, or those of the next token.
  const int64_t near = kAhead / std::max<int64_t>(stride * sizeof(T), 1) + 1, lead = std::min(near, count);
  T* head = heads.at<T>(token);
  for (int64_t h = 0; h < count; ++h, head += stride) {
    const int64_t ahead = h + lead < count ? lead * stride * sizeof(T) : next + (lead - count) * stride * sizeof(T);
    prefetch_bytes(head, 2 * half * sizeof(T), ahead);
    staging.read(head, 2 * half);
    turn_head<Interleaved>(staging.writable(head), cos, sin, half);
    staging.commit(head, 2 * half);
  }
}

template <bool Interleaved, class T, class C>
void rotate(const Tensor& positions, const Tensor& query, const Tensor& key, const Tensor& cos_sin) {
  const int64_t width = cos_sin.size(1), half = width / 2;
  parallel_for(query.size(0), (query.size(1) + key.size(1)) * width, [&](int64_t begin, int64_t end) {
    const Scratch angles(2 * whole_twos(half));
    float *const cos = angles.get(), *const sin = cos + whole_twos(half);
    Staging<C> table(width, cos_sin.stride(1));
    Staging<T> of_query(width, query.stride(2)), of_key(width, key.stride(2));
    auto position_of = [&](int64_t token) {
      const int64_t position = positions.index(token);
      return position < cos_sin.size(0) ? position : -1;
    };
    for (int64_t token = begin; token < end; ++token) {
      const int64_t position = position_of(token), upcoming = position_of(std::min(token + 1, end - 1));
      if (position < 0) continue;
      if (upcoming >= 0) prefetch_bytes(cos_sin.at<C>(upcoming), width * sizeof(C));
      const C* const row = table.read(cos_sin.at<C>(position), width);
      constexpr bool kPaired = !Interleaved && kPrefersPairs<T>;
      widen<kPaired>(row, cos, half), widen<kPaired>(row + half, sin, half);
      turn_heads<Interleaved>(query, token, of_query, cos, sin, half);
      turn_heads<Interleaved>(key, token, of_key, cos, sin, half);
    }
  });
}

void rotary_embedding(Tensor positions, Tensor query, Tensor key, Tensor cos_sin, bool interleaved) {
  if (cos_sin.size(1) == 0 || query.size(1) + key.size(1) == 0) return;
  with_float_type(query.dtype, [&]<class T> {
    const auto as_stored = interleaved ? rotate<true, T, T> : rotate<false, T, T>;
    const auto wide = interleaved ? rotate<true, T, float> : rotate<false, T, float>;
    (cos_sin.dtype == query.dtype ? as_stored : wide)(positions, query, key, cos_sin);
  });
}

}  // namespace

KERNPROOF_EXPORT(rotary_embedding)

}  // namespace kernproof
