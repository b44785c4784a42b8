// top_k_top_p, min_p and token_logprobs.
#include "logits_select.h"

#include <vector>

#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

// Calls find_cut(row index, row, summary) for each row that is_on and has a softmax, and drops what is outside.
template <class T, class IsOn, class FindCut>
void truncate_rows(const Tensor& logits, int64_t begin, int64_t end, IsOn is_on, FindCut find_cut) {
  const int64_t width = logits.size(1);
  Staging<T> staging(width, logits.stride(1));
  Summary summary(width);
  for (int64_t b = begin; b < end; ++b) {
    if (!is_on(b)) continue;
    const T* row = staging.read(logits.at<T>(b), width);
    if (!summary.read(row)) continue;
    drop_outside(staging.writable(logits.at<T>(b)), summary, find_cut(b, row, summary));
    staging.commit(logits.at<T>(b), width);
  }
}

void top_k_top_p(Tensor logits, Tensor k, Tensor p) {
  const int64_t width = logits.size(1);
  if (width == 0) return;
  const auto has_k = [&](int64_t b) { return 0 < k.index(b) && k.index(b) < width; };
  const auto has_p = [&](int64_t b) { return *p.at<float>(b) < 1; };
  parallel_for(logits.size(0), width, [&](int64_t begin, int64_t end) {
    Selector selector(width);
    with_float_type(logits.dtype, [&]<class T>() {
      const auto find_cut = [&](int64_t b, const T* row, const Summary& summary) {
        if (!has_k(b)) return selector.top_p(row, summary, *p.at<float>(b));
        const float lowest = selector.top_k(row, summary, k.index(b)).value;
        return has_p(b) ? selector.top_p_of_top_k(summary.top, lowest, *p.at<float>(b)) : Cut{lowest};
      };
      truncate_rows<T>(logits, begin, end, [&](int64_t b) { return has_k(b) || has_p(b); }, find_cut);
    });
  });
}

void min_p(Tensor logits, Tensor p) {
  const auto find_cut = [&](int64_t b, const void*, const Summary& summary) {
    const double lowest = summary.top + std::log(double(*p.at<float>(b)));
    return Cut{float(lowest) < lowest ? std::nextafter(float(lowest), kInfinity) : float(lowest)};
  };
  parallel_for(logits.size(0), logits.size(1), [&](int64_t begin, int64_t end) {
    with_float_type(logits.dtype, [&]<class T>() {
      truncate_rows<T>(logits, begin, end, [&](int64_t b) { return *p.at<float>(b) > 0; }, find_cut);
    });
  });
}

struct Token {
  float logit;
  int64_t id;
};

// The tokens of the cut, best first, and tied ones by id.
template <class T>
void list_tokens(const T* row, const Summary& summary, Cut cut, std::vector<Token>& tokens) {
  tokens.clear();
  for (int64_t chunk = 0; chunk < summary.chunks; ++chunk) {
    if (summary.maxima[chunk] < cut.value || (summary.maxima[chunk] == cut.value && cut.ties == 0)) continue;
    for (int64_t id = summary.begin(chunk); id < summary.end(chunk); ++id) {
      const float logit = read_logit(row + id);
      if (logit < cut.value || (logit == cut.value && cut.ties == 0)) continue;
      cut.ties -= logit == cut.value;
      tokens.push_back({logit, id});
    }
  }
  std::ranges::sort(tokens, [](Token a, Token b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); });
}

void token_logprobs(Tensor logits, Tensor token_ids, int64_t num_top, Tensor logprob, Tensor rank, Tensor top_logprobs,
                    Tensor top_ids) {
  const int64_t width = logits.size(1);
  parallel_for(logits.size(0), width, [&](int64_t begin, int64_t end) {
    Summary summary(width);
    Selector selector(width);
    std::vector<Token> best;
    with_float_type(logits.dtype, [&]<class T>() {
      Staging<T> staging(width, logits.stride(1));
      for (int64_t b = begin; b < end; ++b) {
        const T* row = staging.read(logits.at<T>(b), width);
        const bool has_softmax = summary.read(row);
        const float top = has_softmax ? summary.top : kNan, own = read_logit(row + token_ids.index(b));

        I32 at_least_own{};
        const double log_sum = std::log(mass(row, width, [&](F32 x) KERNPROOF_INLINE_LAMBDA {
          at_least_own -= x >= own;
          return x - top;
        }));
        const int64_t padding = own == -kInfinity ? -width & (kLanes - 1) : 0;
        *rank.at<int64_t>(b) = reduce_add(U32(at_least_own)) - padding;
        *logprob.at<float>(b) = has_softmax ? float(double(own) - top - log_sum) : kNan;

        if (has_softmax && num_top) list_tokens(row, summary, selector.top_k(row, summary, num_top), best);
        for (int64_t i = 0; i < num_top; ++i) {
          *top_logprobs.at<float>(b, i) = has_softmax ? float(double(best[i].logit) - top - log_sum) : kNan;
          *top_ids.at<int64_t>(b, i) = has_softmax ? best[i].id : i;
        }
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(top_k_top_p)
KERNPROOF_EXPORT(min_p)
KERNPROOF_EXPORT(token_logprobs)

}  // namespace kernproof
