// rejection_sample. A draft's verdict takes two numbers, so a request reads only the rows of its last token.
#include <cmath>
#include <tuple>

#include "export.h"
#include "flow.h"
#include "parallel.h"
#include "philox.h"

namespace kernproof {
namespace {

constexpr int64_t kPiece = 512;

// Draws from max(p - q, 0), or from p if there is no q. Gives kNoMass or kSpoiled if it cannot.
constexpr int64_t kSpoiled = -1, kNoMass = -2;
int64_t draw(const float* p, const float* q, int64_t width, double u, std::vector<double>& ends) {
  auto weight = [&](int64_t i) { return q ? max(0.0f, p[i] - q[i]) : p[i]; };
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kPiece) {
    const int64_t end = std::min(begin + kPiece, width);
    F32 sums[4] = {};
    int64_t i = begin;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      for (int j = 0; j < 4; ++j) {
        const F32 own = load(p + i + j * kLanes);
        sums[j] += q ? max(F32{}, own - load(q + i + j * kLanes)) : own;
      }
    }
    total += reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; i < end; ++i) total += weight(i);
    ends[begin / kPiece] = total;
  }
  if (!(total > 0 && std::isfinite(total))) return total == 0 ? kNoMass : kSpoiled;
  const double target = std::min(u * total, std::nextafter(total, 0.0));
  const int64_t piece = std::ranges::find_if(ends, [&](double end) { return end > target; }) - ends.begin();

  // The last token that has weight and starts at or before the target. Rounding cannot make that a dropped one.
  double start = piece ? ends[piece - 1] : 0;
  int64_t token = kSpoiled;
  for (int64_t i = piece * kPiece; i < std::min((piece + 1) * kPiece, width) && start <= target; start += weight(i++)) {
    if (weight(i) > 0) token = i;
  }
  return token;
}

// Or -1 if all are zero, or one is not finite. Probabilities are in the order of their bits, with NaN above them all.
int64_t first_largest(const float* p, int64_t width) {
  auto size = [&](int64_t i) { return std::bit_cast<int32_t>(p[i]) & 0x7FFFFFFF; };
  int32_t top = 0;
  int64_t token = -1;
  for (int64_t begin = 0; begin < width; begin += kPiece) {
    const int64_t end = std::min(begin + kPiece, width);
    I32 highest = {};
    int64_t i = begin;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      prefetch_bytes(p + i, 2 * sizeof(F32), kPiece * sizeof(float));
      highest = max(highest, max(I32(abs(load(p + i))), I32(abs(load(p + i + kLanes)))));
    }
    int32_t own = reduce_max(highest);
    for (; i < end; ++i) own = std::max(own, size(i));
    if (own > top) top = own, token = begin;
  }
  while (token >= 0 && size(token) != top) ++token;
  return top < 0x7F800000 ? token : -1;
}

void rejection_sample(Tensor target_probs, Tensor draft_probs, Tensor draft_ids, Tensor seeds, Tensor steps,
                      std::optional<Tensor> greedy, Tensor tokens) {
  const int64_t drafts = draft_ids.size(1), width = target_probs.size(2);
  share_out(seeds.size(0), width, [&](Work work) {
    std::vector<double> ends(ceil_div(width, kPiece));
    Staging<float> of_target(width, target_probs.stride(2)), of_draft(drafts ? width : 0, draft_probs.stride(2));

    // And whether it is an accepted draft.
    auto token_at = [&](int64_t b, int64_t place, int64_t draft) -> std::pair<int64_t, bool> {
      auto target = [&] { return of_target.read(target_probs.at<float>(b, place), width); };
      if (greedy && *greedy->at<uint8_t>(b)) {
        const int64_t best = first_largest(target(), width);
        return {best, best >= 0 && best == draft};
      }
      const auto [to_draw, to_accept] = uniforms(seeds.index(b), uint64_t(steps.index(b)) + place);
      if (draft >= 0) {
        if (to_accept * *draft_probs.at<float>(b, place, draft) < *target_probs.at<float>(b, place, draft))
          return {draft, true};
        const float* q = of_draft.read(draft_probs.at<float>(b, place), width);
        if (const int64_t token = draw(target(), q, width, to_draw, ends); token != kNoMass) return {token, false};
      }
      return {std::max<int64_t>(draw(target(), nullptr, width, to_draw, ends), -1), false};
    };

    while (work.take(std::max<int64_t>(kElementsPerThread / width, 1))) {
      for (int64_t b = work.begin; b < work.end; ++b) {
        bool goes_on = true;
        for (int64_t place = 0; place <= drafts; ++place) {
          const int64_t draft = place < drafts ? draft_ids.index(b, place) : -1;
          int64_t& token = *tokens.at<int64_t>(b, place) = -1;
          if (goes_on) std::tie(token, goes_on) = token_at(b, place, draft);
        }
      }
    }
  });
}

}  // namespace

KERNPROOF_EXPORT(rejection_sample)

}  // namespace kernproof
