// fused_moe. Each expert multiplies all of its tokens at once, straight from its stored weights.
// Intermediate values are float32, but for the factors of a bfloat16 dot product.
#include <atomic>
#include <span>

#include "activations.h"
#include "bfloat16_dot.h"
#include "experts.h"
#include "export.h"
#include "gemm/few_rows.h"
#include "quantize.h"
#include "two_vectors.h"

namespace kernproof {
namespace {

using namespace gemm;

// Tokens are taken this many at a time, which bounds the scratch memory.
constexpr int64_t kTokensAtOnce = 2048;
// Experts with few tokens are taken together, up to this many routes, so that threads seldom wait for each other.
constexpr int64_t kRoutesAtOnce = 256;
constexpr int kFewRows = kLanes == 16 ? 16 : 8;

struct Route {
  int64_t expert, token;  // tokens count from the first of those that are taken at once
  float weight;
};

// The routes of some tokens, by expert. A token that names an expert twice gets one route, so no two rows of an
// expert add into the same place.
std::vector<Route> routes_of(const Tensor& weights, const Tensor& ids, int64_t experts, int64_t begin, int64_t end) {
  std::vector<Route> routes;
  for (int64_t token = begin; token < end; ++token) {
    for (int64_t k = 0; k < ids.size(1); ++k) {
      Route route = {ids.index(token, k), token - begin, 0.0f};
      read_floats(weights, token * weights.stride(0) + k * weights.stride(1), 1, 1, &route.weight);
      if (route.expert >= 0 && route.expert < experts) routes.push_back(route);
    }
  }
  std::stable_sort(routes.begin(), routes.end(), [](const Route& a, const Route& b) { return a.expert < b.expert; });
  size_t kept = 0;
  for (const Route& route : routes) {
    if (kept && routes[kept - 1].expert == route.expert && routes[kept - 1].token == route.token) {
      routes[kept - 1].weight += route.weight;
    } else {
      routes[kept++] = route;
    }
  }
  routes.resize(kept);
  return routes;
}

// The routes of each of the first experts, for as many experts as have `most` routes together.
std::vector<std::span<const Route>> next_batch(std::span<const Route> routes, size_t most) {
  std::vector<std::span<const Route>> batch;
  for (size_t begin = 0, end = 0; begin < routes.size(); begin = end) {
    while (end < routes.size() && routes[end].expert == routes[begin].expert) ++end;
    if (end > most) break;
    batch.push_back(routes.subspan(begin, end - begin));
  }
  return batch;
}

// Either of an expert's products. The first gathers its tokens' rows of x, and writes a row for each route. The
// second reads those, and adds them, weighted, to its tokens' rows.
struct Step {
  bool is_first;
  const Route* routes;
  int64_t rows;
  Tensor x;
  int64_t x_width;
  float* to;
  int64_t to_stride;
  std::atomic<bool>* needs_float32;  // without it, no bfloat16 dot product is used

  void read(int64_t m, int64_t start, int64_t count, float* into) const {
    const int64_t present = std::min(count, x_width - start), row = is_first ? routes[m].token : m;
    const int64_t next = is_first ? routes[std::min(m + 2, rows - 1)].token : m + 2;
    prefetch_bytes(x.bytes + (next * x.stride(0) + start) * x.itemsize,
                   std::min<int64_t>(present, kStripDepth) * x.itemsize);
    read_floats(x, row * x.stride(0) + start * x.stride(1), x.stride(1), present, into);
    std::fill(into + present, into + count, 0.0f);
  }

  void finish(int64_t m, int64_t n, int64_t count, const float* sums) const {
    if (is_first) return void(std::copy_n(sums, count, to + m * to_stride + n));
    float* const totals = to + routes[m].token * to_stride + n;
    const float weight = routes[m].weight;
    if (m + 2 < rows) prefetch_bytes(to + routes[m + 2].token * to_stride + n, count * sizeof(float));
    for (int64_t i = 0; i < count; ++i) totals[i] += weight * sums[i];
  }
};

template <class Weights>
struct ExpertProduct : Weights, Step {
  void read_x(int64_t m, int64_t start, int64_t count, float* into) const {
    read(m, start, count, into);
    for (int64_t k = 0; k < count; k += Weights::kChunk) Weights::reorder(into + k);
  }
};

template <class Weights>
void multiply_by(const Expert& expert, const Step& step, int64_t begin, int64_t end) {
  multiply(ExpertProduct<Weights>{Weights(expert), step}, begin, end);
}

#if defined(KERNPROOF_BFLOAT16_DOT)
// It asks for float32 where a subnormal factor could matter. Looking through all weights would take as long as the
// product, but while x is below 2^30 a lost subnormal weight shows only in a tiny sum.
struct PairedProduct : PairedWeights, Step {
  mutable std::vector<bool> is_searched = {};

  void read_x(int64_t m, int64_t start, int64_t count, float* into) const {
    LeastBFloat16 least;
    I16 largest = {};
    auto keep = [&](int64_t k, F32 pairs) KERNPROOF_INLINE_LAMBDA {
      least.include(pairs), largest = max(largest, I16(pairs) & 0x7FFF), store(into + k, pairs);
    };
    auto row_at = [&]<class T>(int64_t row) {
      return x.at<T>(is_first ? routes[std::min(row, rows - 1)].token : row) + 2 * start;
    };
    if (is_first) {
      const BFloat16 *const from = row_at.operator()<BFloat16>(m), *const next = row_at.operator()<BFloat16>(m + 2);
      for (int64_t k = 0; k < count; k += kLanes) __builtin_prefetch(next + 2 * k), keep(k, cells_of(from + 2 * k));
    } else {
      const float *const from = row_at.operator()<float>(m), *const next = row_at.operator()<float>(m + 2);
      for (int64_t k = 0; k < count; k += kLanes) {
        prefetch_bytes(next + 2 * k, 2 * sizeof(F32));
        const auto [even, odd] = load_pairs(from + 2 * k);
        keep(k, round_and_pair_up(even, odd));
      }
    }
    if (least.is_below(0x1p-126f) || any_above(largest, I16{} + ((127 + 30) << 7))) *needs_float32 = true;
  }

  void finish(int64_t m, int64_t n, int64_t count, const float* sums) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      for (uint32_t tiny = lane_bits(abs(load(sums + i)) < 0x1p-40f); tiny; tiny &= tiny - 1) {
        if (const int64_t place = i + std::countr_zero(tiny); place < count) search(n + place);
      }
    }
    Step::finish(m, n, count, sums);
  }

  void search(int64_t n) const {
    is_searched.resize(columns);
    if (is_searched[n]) return;
    is_searched[n] = true;
    if (has_subnormal(matrix.at<BFloat16>(n), 2 * depth)) *needs_float32 = true;
  }
};
#endif

template <class T>
void multiply_by_plain(const Expert& expert, const Step& step, int64_t begin, int64_t end) {
#if defined(KERNPROOF_BFLOAT16_DOT)
  if (std::is_same_v<T, BFloat16> && step.needs_float32 && prefers_pairs(step.rows) && step.x.stride(1) == 1 &&
      expert.matrix.stride(1) == 1 && expert.matrix.size(1) % (2 * kLanes) == 0) {
    const PairedProduct product{{expert.matrix}, step};
    return step.rows <= most_unblocked_rows<BFloat16Pairs>() ? multiply_few_rows<6>(product, begin, end)
                                                             : multiply(product, begin, end);
  }
#endif
  if (step.rows > kFewRows || expert.matrix.stride(1) != 1)
    return multiply_by<PlainWeights<T>>(expert, step, begin, end);
  multiply_few_rows<kRegisters == 32 ? 6 : 3>(ExpertProduct<PlainWeights<T>>{PlainWeights<T>(expert), step}, begin,
                                              end);
}

auto multiplier_of(DType dtype, const std::optional<Tensor>& scales) {
  if (scales && scales->dtype != DType::kFloat32) return multiply_by<QuantizedWeights<Fp4Chunks>>;
  switch (dtype) {
    case DType::kFloat32: return multiply_by_plain<float>;
    case DType::kHalf: return multiply_by_plain<Half>;
    case DType::kBFloat16: return multiply_by_plain<BFloat16>;
    case DType::kInt8: return multiply_by<QuantizedWeights<Int8Chunks>>;
    case DType::kE4M3: return multiply_by<QuantizedWeights<E4M3Chunks>>;
    default: return multiply_by<QuantizedWeights<Int4Chunks>>;
  }
}

// Overwrites each row's gate with activation(gate) * up.
template <class Activation>
void activate(float* gate_up, int64_t rows, int64_t stride, int64_t width) {
  parallel_for(rows, 2 * width, [&](int64_t begin, int64_t end) {
    for (float* row = gate_up + begin * stride; row < gate_up + end * stride; row += stride) {
      in_twos(width, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
        const Pairs gate = read_two<false>(row + i, count), up = read_two<false>(row + width + i, count);
        F32 active[] = {gate.first, gate.second};
        Activation::apply(active);
        write_two<false>(row + i, {active[0] * up.first, active[1] * up.second}, count);
      });
    }
  });
}

// Overwrites each of a row's groups with code * scale.
template <class Format>
void round_groups(float* rows, int64_t height, int64_t stride, int64_t width, int64_t groups) {
  const int64_t size = width / groups;
  parallel_for(height * groups, size, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      float* const run = rows + group / groups * stride + group % groups * size;
      const float scale = dynamic_scale<Format>(amax_bits(run, size)), inverse = 1.0f / scale;
      auto rounded = [&](F32 x) KERNPROOF_INLINE_LAMBDA { return Format::decode(Format::encode(x * inverse)) * scale; };
      in_twos(size, [&](int64_t i, auto count) KERNPROOF_INLINE_LAMBDA {
        const Pairs two = read_two<false>(run + i, count);
        write_two<false>(run + i, {rounded(two.first), rounded(two.second)}, count);
      });
    }
  });
}

// The values that a row of codes stands for.
template <class Format>
void read_codes(const Tensor& codes, const Tensor& scales, int64_t row, float* to) {
  const int64_t width = codes.size(1), size = width / scales.size(1);
  Staging<int8_t> staging(width, codes.stride(1));
  const int8_t* from = staging.read(codes.at<int8_t>(row), width);
  for (int64_t group = 0; group < scales.size(1); ++group, from += size, to += size) {
    const float scale = *scales.at<float>(row, group);
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) store(to + i, Format::decode(load(from + i)) * scale);
    if (i < size) store(to + i, Format::decode(load(from + i, size - i)) * scale, size - i);
  }
}

void fused_moe(Tensor x, Tensor w13, Tensor w2, Tensor topk_weights, Tensor topk_ids, std::string_view activation,
               std::optional<Tensor> w13_scale, std::optional<Tensor> w2_scale, int64_t group_rows,
               std::optional<Tensor> w13_global_scale, std::optional<Tensor> w2_global_scale,
               std::optional<std::string_view> input_format, bool group_inputs, std::optional<Tensor> x_scale,
               std::optional<DType>, Tensor y) {
  const int64_t tokens = x.size(0), hidden = x.size(1), width = w13.size(1) / 2;
  if (tokens == 0 || hidden == 0) return;
  const auto multiply_step = multiplier_of(w13.dtype, w13_scale);
  const auto gate = activation == "silu" ? activate<Silu> : activation == "gelu" ? activate<Gelu> : activate<GeluTanh>;
  const auto round_inputs = input_format == "int8" ? round_groups<Int8> : round_groups<E4M3>;
  const auto read_x_codes = input_format == "int8" ? read_codes<Int8> : read_codes<E4M3>;
  const auto expert = [&](bool is_first, int64_t index) {
    const auto &scales = is_first ? w13_scale : w2_scale, &global = is_first ? w13_global_scale : w2_global_scale;
    return Expert{expert_of(is_first ? w13 : w2, index), scales ? expert_of(*scales, index) : Tensor(), group_rows,
                  global ? *global->at<float>(index) : 1.0f};
  };

  // The extra cache line keeps rows of a power-of-two width out of each other's cache sets.
  const int64_t most = std::min(tokens, kTokensAtOnce), totals_stride = hidden + 16;
  const int64_t across = common_strip_columns();
  const int64_t most_routes = std::max(most, std::min(most * topk_ids.size(1), kRoutesAtOnce));
  const int64_t strides[2] = {2 * width + 16, 1};
  if (double(most_routes) * double(std::max(totals_stride, strides[0])) > 0x1p60) throw std::bad_alloc();
  const auto totals = std::make_unique_for_overwrite<float[]>(most * totals_stride);
  const auto gate_up = std::make_unique_for_overwrite<float[]>(most_routes * strides[0]);
  const Output output(y, std::nullopt);
  // With an input format, the products read the values that the codes of x stand for.
  const auto rounded_x = std::make_unique_for_overwrite<float[]>(input_format ? most * totals_stride : 0);
  const int64_t rounded_strides[2] = {totals_stride, 1};
  const Tensor source =
      input_format ? Tensor{reinterpret_cast<char*>(rounded_x.get()), DType::kFloat32, 4, 2, nullptr, rounded_strides}
                   : x;

  const auto add_up = [&](int64_t first, int64_t count, std::atomic<bool>* needs_float32) {
    parallel_for(count, hidden, [&](int64_t begin, int64_t end) {
      std::fill(&totals[begin * totals_stride], totals.get() + end * totals_stride, 0.0f);
      for (int64_t row = begin; input_format && row < end; ++row) {
        float* const to = &rounded_x[row * totals_stride];
        x_scale ? read_x_codes(x, *x_scale, first + row, to)
                : read_floats(x, (first + row) * x.stride(0), x.stride(1), hidden, to);
      }
    });
    if (input_format && !x_scale)
      round_inputs(rounded_x.get(), count, totals_stride, hidden, group_inputs ? w13_scale->size(2) : 1);
    Tensor own_x = source;
    if (!input_format) own_x.bytes += first * x.stride(0) * x.itemsize;
    const std::vector<Route> routes = routes_of(topk_weights, topk_ids, w13.size(0), first, first + count);
    for (size_t done = 0; width && done < routes.size();) {
      const std::vector<std::span<const Route>> batch = next_batch(std::span(routes).subspan(done), most_routes);
      const Route* const start = &routes[done];
      const int64_t rows = batch.back().data() + batch.back().size() - start, threads = omp_get_max_threads();
      auto multiply_strips = [&](bool is_first, std::span<const Route> own, int64_t begin, int64_t end) {
        float* const own_rows = &gate_up[(own.data() - start) * strides[0]];
        const Tensor gated = {reinterpret_cast<char*>(own_rows), DType::kFloat32, 4, 2, nullptr, strides};
        const int64_t count = own.size(), index = own[0].expert;
        const Step step =
            is_first ? Step{true, own.data(), count, own_x, hidden, own_rows, strides[0], needs_float32}
                     : Step{false, own.data(), count, gated, width, totals.get(), totals_stride, needs_float32};
        multiply_step(expert(is_first, index), step, begin * across,
                      std::min(end * across, is_first ? 2 * width : hidden));
      };
      const int64_t strips = ceil_div(2 * width, across), experts = batch.size();
      const int64_t pieces = std::min(strips, experts >= 4 * threads ? 1 : threads);
      std::atomic<int64_t> next = 0;
      parallel_for(experts * pieces, rows * hidden * width / (experts * pieces), [&](int64_t, int64_t) {
        for (int64_t task; (task = next++) < experts * pieces;) {
          multiply_strips(true, batch[task / pieces], task % pieces * strips / pieces,
                          (task % pieces + 1) * strips / pieces);
        }
      });
      gate(gate_up.get(), rows, strides[0], width);
      if (input_format) round_inputs(gate_up.get(), rows, strides[0], width, group_inputs ? w2_scale->size(2) : 1);
      // A column's experts are added by one thread, in order.
      parallel_for(ceil_div(hidden, across), rows * width * across / 2, [&](int64_t begin, int64_t end) {
        for (const auto own : batch) multiply_strips(false, own, begin, end);
      });
      done += rows;
    }
  };
  for (int64_t first = 0; first < tokens; first += most) {
    const int64_t count = std::min(most, tokens - first);
    std::atomic<bool> needs_float32 = false;
    add_up(first, count, &needs_float32);
    if (needs_float32) add_up(first, count, nullptr);
    parallel_for(count, hidden, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) output.finish(first + row, 0, hidden, &totals[row * totals_stride]);
    });
  }
}

}  // namespace

KERNPROOF_EXPORT(fused_moe)

}  // namespace kernproof
