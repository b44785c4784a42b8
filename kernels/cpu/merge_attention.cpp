// merge_attention. The weights of some rows are worked out side by side, and then each row is summed.
#include <cmath>
#include <limits>

#include "export.h"
#include "parallel.h"
#include "two_vectors.h"
#include "vec/exp.h"

namespace kernproof {
namespace {

constexpr float kEmpty = -std::numeric_limits<float>::infinity();
constexpr int64_t kAheadBytes = 2048;

// Lane i is of the i-th of some heads of one token.
struct Part {
  F32 lse, weight;
};

template <class T>
struct Term {
  const T* row;
  float weight;
};

// Fills in the weights, and gives the log-sum-exp.
F32 weigh(std::vector<Part>& parts) {
  F32 top = splat(std::numeric_limits<float>::lowest()), total = {};
  for (const Part& part : parts) top = max(part.lse, top);
  for (Part& part : parts) total += part.weight = exp_without_overflow(part.lse - top);
  for (Part& part : parts) part.weight = with_plain_nan(part.weight / total);
  for (int lane = 0; lane < kLanes; ++lane) top[lane] += std::log(total[lane]);
  return top;
}

template <class T>
KERNPROOF_INLINE void add_up(std::span<const Term<T>> terms, T* to, int64_t width, Flow flow) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    F32 sums[4] = {};
    for (const auto [row, weight] : terms) {
      flow.fetch(row + i, 4 * kLanes * sizeof(T));
      for (int j = 0; j < 4; j += 2) {
        const auto [first, second] = read_two<kPrefersPairs<T>>(row + i + j * kLanes);
        sums[j] = multiply_add(first, splat(weight), sums[j]),
        sums[j + 1] = multiply_add(second, splat(weight), sums[j + 1]);
      }
    }
    for (int j = 0; j < 4; j += 2)
      write_two<kPrefersPairs<T>>(to + i + j * kLanes, {sums[j], sums[j + 1]}, Whole(), flow);
  }
  for (; i < width; i += kLanes) {
    const int64_t count = std::min<int64_t>(width - i, kLanes);
    F32 sum = {};
    for (const auto [row, weight] : terms) {
      sum = multiply_add(count == kLanes ? load(row + i) : load(row + i, count), splat(weight), sum);
    }
    count == kLanes ? store(to + i, sum) : store(to + i, sum, count);
  }
}

void merge_attention(Tensor outputs, Tensor lses, Tensor output, Tensor lse) {
  const int64_t count = outputs.size(0), heads = outputs.size(2), width = outputs.size(3);
  const int64_t across = ceil_div(heads, kLanes), step = outputs.stride(3);
  const Flow flow = {kAheadBytes, is_worth_streaming(outputs, output)};
  parallel_for(outputs.size(1) * across, kLanes * count * width / 2, [&](int64_t begin, int64_t end) {
    with_float_type(outputs.dtype, [&]<class T> {
      std::vector<Part> parts(count);
      std::vector<Term<T>> terms(count);
      std::vector<T> gathered(step == 1 ? 0 : count * width);
      Staging<T> staging(width, output.stride(2));
      for (int64_t item = begin; item < end; ++item) {
        const int64_t token = item / across, first = item % across * kLanes;
        const int64_t lanes = std::min<int64_t>(heads - first, kLanes);
        for (int64_t s = 0; s < count; ++s) {
          float logs[kLanes] = {};
          const float* from = lses.at<float>(s, token, first);
          if (lanes == kLanes && lses.stride(2) == 1) {
            parts[s].lse = load(from);
            continue;
          }
          for (int lane = 0; lane < lanes; ++lane) logs[lane] = from[lane * lses.stride(2)];
          parts[s].lse = load(logs);
        }
        const F32 merged = weigh(parts);
        for (int lane = 0; lane < lanes; ++lane) {
          size_t used = 0;
          for (int64_t s = 0; s < count; ++s) {
            if (parts[s].lse[lane] == kEmpty) continue;
            const T* row = outputs.at<T>(s, token, first + lane);
            for (int64_t i = 0; step != 1 && i < width; ++i) gathered[s * width + i] = row[i * step];
            terms[used++] = {step == 1 ? row : gathered.data() + s * width, parts[s].weight[lane]};
          }
          T* to = output.at<T>(token, first + lane);
          add_up<T>({terms.data(), used}, staging.writable(to), width, flow);
          staging.commit(to, width);
          *lse.at<float>(token, first + lane) = merged[lane];
        }
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(merge_attention)

}  // namespace kernproof
