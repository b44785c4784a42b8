// moe_route and moe_align.
#include <limits>
#include <vector>

#include "export.h"
#include "parallel.h"
#include "vec/exp.h"

namespace kernproof {
namespace {

constexpr int32_t kOut = std::numeric_limits<int32_t>::min();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Integers in the order of the floats, above kOut and with NaN on top. All but NaN turn back in the same way.
template <class Bits>
KERNPROOF_INLINE Bits flipped(Bits bits) {
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}
KERNPROOF_INLINE I32 keys_of(F32 merits) { return merits == merits ? flipped(I32(merits)) : splat(0x7FC00000); }
KERNPROOF_INLINE float merit_of(int32_t key) { return std::bit_cast<float>(flipped(key)); }

// The place of the first of the largest keys, which is then out. Their count is whole vectors.
KERNPROOF_INLINE int take_best(int32_t* keys, int count) {
  I32 top = load(keys), where = {};
  for (int i = kLanes; i < count; i += kLanes) {
    const I32 next = load(keys + i);
    where = next > top ? splat(i) : where, top = max(top, next);
  }
  const int best = reduce_min(top == reduce_max(top) ? where + kLaneNumbers : splat(count));
  // A whole vector is written, since the next load could not take its value from a narrower store.
  int32_t* const around = keys + best / kLanes * kLanes;
  store(around, kLaneNumbers == best % kLanes ? splat(kOut) : load(around));
  return best;
}

// The best key of a group or, with `both`, the sum of its best two. It reads up to a vector past the group.
KERNPROOF_INLINE int32_t group_key(const int32_t* keys, int size, bool both) {
  I32 first = splat(kOut), second = first;
  for (int i = 0; i < size; i += kLanes) {
    const I32 next = kLaneNumbers < size - i ? load(keys + i) : splat(kOut);
    second = max(second, min(first, next)), first = max(first, next);
  }
  const int32_t best = reduce_max(first);
  if (!both || size == 1) return best;
  const bool is_tied = std::popcount(lane_bits(first == best)) > 1;
  return keys_of(splat(merit_of(best) + merit_of(is_tied ? best : reduce_max(first == best ? second : first))))[0];
}

// In place. What lies past the experts is -inf before, and 0 after.
KERNPROOF_INLINE void score(float* row, int count, bool is_softmax) {
  if (!is_softmax) {
    for (int i = 0; i < count; i += kLanes) store(row + i, 1.0f / (1.0f + exp(-load(row + i))));
    return;
  }
  F32 top = load(row), sums = {};
  for (int i = kLanes; i < count; i += kLanes) top = max(top, load(row + i));
  const float largest = reduce_max(top);
  for (int i = 0; i < count; i += kLanes) {
    const F32 weights = exp_without_overflow(load(row + i) - largest);
    store(row + i, weights), sums += weights;
  }
  const float inverse = 1.0f / reduce_add(sums);
  for (int i = 0; i < count; i += kLanes) store(row + i, load(row + i) * inverse);
}

void moe_route(Tensor logits, int64_t top_k, std::string_view scoring, bool renormalize, std::optional<Tensor> bias,
               int64_t num_groups, int64_t top_groups, float scale, Tensor weights, Tensor ids) {
  const int experts = logits.size(1), size = experts / num_groups, count = ceil_div(experts, kLanes) * kLanes;
  const int groups = ceil_div(num_groups, kLanes) * kLanes;
  const bool is_softmax = scoring == "softmax";
  parallel_for(logits.size(0), 16 * count, [&](int64_t begin, int64_t end) {
    std::vector<float> floats(2 * count);
    std::vector<int32_t> integers(2 * count + kLanes + groups + top_k);
    float *const scores = floats.data(), *const shifts = scores + count;
    int32_t *const keys = integers.data(), *const competing = keys + count + kLanes;
    int32_t *const group_keys = competing + count, *const chosen = group_keys + groups;
    for (int i = 0; bias && i < experts; ++i) shifts[i] = *bias->at<float>(i);
    with_float_type(logits.dtype, [&]<class T> {
      Staging<T> input(experts, logits.stride(1));
      for (int64_t token = begin; token < end; ++token) {
        const T* const from = input.read(logits.at<T>(token), experts);
        for (int i = 0; i < count; i += kLanes) {
          const int rest = experts - i;
          store(scores + i, rest >= kLanes ? load(from + i) : kLaneNumbers < rest ? load(from + i, rest) : -kInfinity);
        }
        score(scores, count, is_softmax);
        for (int i = 0; i < count; i += kLanes)
          store(keys + i, kLaneNumbers < experts - i ? keys_of(load(scores + i) + load(shifts + i)) : splat(kOut));

        int32_t* among = keys;
        if (top_groups < num_groups) {
          for (int g = 0; g < groups; ++g)
            group_keys[g] = g < num_groups ? group_key(keys + g * size, size, bias.has_value()) : kOut;
          std::fill_n(among = competing, count, kOut);
          for (int kept = 0; kept < top_groups; ++kept) {
            const int first = take_best(group_keys, groups) * size;
            std::copy_n(keys + first, size, competing + first);
          }
        }
        float sum = 0;
        for (int k = 0; k < top_k; ++k) sum += scores[chosen[k] = take_best(among, count)];
        const float divisor = !renormalize || sum == 0 ? 1.0f : sum;
        for (int k = 0; k < top_k; ++k) {
          *weights.at<float>(token, k) = scores[chosen[k]] / divisor * scale;
          *ids.at<int32_t>(token, k) = chosen[k];
        }
      }
    });
  });
}

// A counting sort, which keeps each expert's routes in order.
template <class Id>
void align(const Tensor& topk_ids, int64_t experts, int32_t block_size, const std::optional<Tensor>& expert_map,
           const Tensor& sorted_routes, const Tensor& block_experts, const Tensor& padded_count) {
  const int64_t tokens = topk_ids.size(1) ? topk_ids.size(0) : 0, top_k = topk_ids.size(1),
                room = sorted_routes.size(0);
  // Routes that get no place count as one more expert.
  std::vector<int32_t> integers(2 * (experts + 1));
  int32_t *const local = integers.data(), *const places = local + experts + 1;
  for (int64_t e = 0; e <= experts; ++e)
    local[e] = std::min<uint64_t>(expert_map && e < experts ? expert_map->index(e) : e, experts);
  auto for_each_route = [&](auto body) KERNPROOF_INLINE_LAMBDA {
    const Id* const ids = topk_ids.at<Id>();
    const int64_t down = topk_ids.stride(0), across = topk_ids.stride(1);
    for (int64_t token = 0, route = 0; token < tokens; ++token) {
      for (int64_t k = 0; k < top_k; ++k, ++route)
        body(route, local[std::min<uint64_t>(ids[token * down + k * across], experts)]);
    }
  };
  for_each_route([&](int32_t, int32_t expert) KERNPROOF_INLINE_LAMBDA { ++places[expert]; });

  int32_t block = 0;
  for (int32_t e = 0; e < experts; ++e) {
    int32_t left = std::exchange(places[e], block * block_size);
    for (; left > 0; left -= block_size) *block_experts.at<int32_t>(block++) = e;
  }
  *padded_count.at<int32_t>() = block * block_size;
  for (; block < block_experts.size(0); ++block) *block_experts.at<int32_t>(block) = -1;

  Staging<int32_t> output(room, sorted_routes.stride(0));
  int32_t* const to = output.writable(sorted_routes.at<int32_t>());
  const I32 padding = splat(int32_t(tokens * top_k));
  int64_t i = 0;
  for (; i + kLanes <= room; i += kLanes) store(to + i, padding);
  store(to + i, padding, room - i);
  for_each_route([&](int32_t route, int32_t expert) KERNPROOF_INLINE_LAMBDA {
    if (expert < experts) to[places[expert]++] = route;
  });
  output.commit(sorted_routes.at<int32_t>(), room);
}

void moe_align(Tensor topk_ids, int64_t num_experts, int64_t block_size, std::optional<Tensor> expert_map,
               Tensor sorted_routes, Tensor block_experts, Tensor padded_count) {
  (topk_ids.dtype == DType::kInt32 ? align<int32_t> : align<int64_t>)(topk_ids, num_experts, block_size, expert_map,
                                                                      sorted_routes, block_experts, padded_count);
}

}  // namespace

KERNPROOF_EXPORT(moe_route)
KERNPROOF_EXPORT(moe_align)

}  // namespace kernproof
