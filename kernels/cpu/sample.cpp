// sample.
#include "export.h"
#include "logits_row.h"
#include "parallel.h"
#include "philox.h"

namespace kernproof {
namespace {

template <class T>
int64_t first_best(const T* row, const Summary& summary) {
  const float* maxima = summary.maxima.get();
  int64_t token = summary.begin(std::find(maxima, maxima + summary.chunks, summary.top) - maxima);
  while (read_logit(row + token) != summary.top) ++token;
  return token;
}

// `ends` is scratch for the cumulative mass at the end of each chunk.
template <class T>
int64_t draw(const T* row, const Summary& summary, float temperature, double u, double* ends) {
  const auto exponent = [top = summary.top, temperature](F32 x)
                            KERNPROOF_INLINE_LAMBDA { return (x - top) / temperature; };
  double total = 0;
  for (int64_t chunk = 0; chunk < summary.chunks; ++chunk) {
    if (summary.maxima[chunk] > -kInfinity)
      total += chunk_mass(row + summary.begin(chunk), summary.end(chunk) - summary.begin(chunk), exponent);
    ends[chunk] = total;
  }
  const double target = std::min(u * total, std::nextafter(total, 0.0));
  const int64_t chunk = std::upper_bound(ends, ends + summary.chunks, target) - ends;

  // The last token that has weight and starts at or before the target. Rounding cannot make that a dropped one.
  double start = chunk ? ends[chunk - 1] : 0;
  int64_t token = -1;
  for_each_vector(row, summary.begin(chunk), summary.end(chunk), -kInfinity, [&](F32 x, int64_t i) {
    const F32 weights = exp_without_overflow(exponent(x));
    for (int lane = 0; lane < kLanes; start += weights[lane++])
      if (weights[lane] > 0 && start <= target) token = i + lane;
  });
  return token;
}

void sample(Tensor logits, Tensor temperature, Tensor seeds, Tensor steps, Tensor tokens) {
  const int64_t width = logits.size(1);
  parallel_for(logits.size(0), width, [&](int64_t begin, int64_t end) {
    Summary summary(width);
    const auto ends = std::make_unique_for_overwrite<double[]>(summary.chunks);
    with_float_type(logits.dtype, [&]<class T>() {
      Staging<T> staging(width, logits.stride(1));
      for (int64_t b = begin; b < end; ++b) {
        const T* row = staging.read(logits.at<T>(b), width);
        const float divisor = *temperature.at<float>(b);
        int64_t& token = *tokens.at<int64_t>(b);
        if (!summary.read(row)) {
          token = -1;
        } else if (divisor == 0) {
          token = first_best(row, summary);
        } else {
          token = draw(row, summary, divisor, uniforms(seeds.index(b), steps.index(b))[0], ends.get());
        }
      }
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(sample)

}  // namespace kernproof
