// paged_attention and mla_attention. A row's bits depend on its own sequence alone, however the work is shared.
#include <atomic>
#include <cmath>

#include "attention_decode.h"
#include "attention_prefill.h"
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

// Latents are wide, so that more rows would not stay in the cache. All heads of a lone query then are several tasks.
constexpr int64_t kMostLatentRows = 64;

bool is_prefill(const Task& task, int64_t group) { return task.queries * group >= prefill::kPanel; }

double cost(const Attention& call, const Task& task) {
  const Range seen = call.seen(task);
  return double(seen.end - seen.first + 1) * double(task.heads) * double(task.rows + 4);
}

// The dearest first, so that threads which take one after another finish together.
std::vector<Task> make_tasks(const Attention& call, const Tensor& seq_lens, const std::optional<Tensor>& starts) {
  const int64_t heads = call.keys.heads, most_rows = call.is_latent ? kMostLatentRows : prefill::kMostRows;
  std::vector<Task> sequences, tasks;
  double total = 0;
  for (int64_t sequence = 0; sequence < seq_lens.size(0); ++sequence) {
    const int64_t first = starts ? starts->index(sequence) : sequence;
    const int64_t queries = starts ? starts->index(sequence + 1) - first : 1;
    if (queries == 0) continue;
    const int64_t together = call.token_indices ? 1 : queries;
    const int64_t length = call.token_indices ? call.token_indices->size(1) : seq_lens.index(sequence);
    for (int64_t query = first; query < first + queries; query += together) {
      sequences.push_back({sequence, length, query, together, 0, together * call.group, 0, heads});
      total += cost(call, sequences.back());
    }
  }
  for (const Task& whole : sequences) {
    // A decode keeps its heads together, as they are in memory, unless that would leave threads idle.
    const int64_t pieces =
        std::ceil(cost(call, whole) / total * omp_get_max_threads() * (sequences.size() > 1 ? 2 : 1));
    const int64_t heads_each = is_prefill(whole, call.group) ? 1 : ceil_div(heads, pieces);
    Task task = whole;
    for (task.first_head = 0; task.first_head < heads; task.first_head += heads_each) {
      for (task.first_row = 0; task.first_row < whole.rows; task.first_row += most_rows) {
        task.heads = std::min(heads_each, heads - task.first_head);
        task.rows = std::min(most_rows, whole.rows - task.first_row);
        tasks.push_back(task);
      }
    }
  }
  std::ranges::stable_sort(tasks, std::greater(), [&](const Task& task) { return cost(call, task); });
  return tasks;
}

void zero_rows(const Tensor& output, int64_t first) {
  with_float_type(output.dtype, [&]<class T>() {
    for (int64_t row = first; row < output.size(0); ++row)
      for (int64_t head = 0; head < output.size(1); ++head)
        for (int64_t column = 0; column < output.size(2); ++column) *output.at<T>(row, head, column) = from_float<T>(0);
  });
}

// Leaves the task with the tokens that its query lists.
void list_tokens(const Tensor& token_indices, Task& task, std::vector<int64_t>& listed) {
  listed.clear();
  for (int64_t i = 0; i < token_indices.size(1); ++i) {
    if (const int64_t token = token_indices.index(task.first_query, i); token >= 0) listed.push_back(token);
  }
  task.listed = listed.data(), task.length = listed.size();
}

void attend(const Attention& call, const Tensor& seq_lens, const std::optional<Tensor>& query_start_loc) {
  if (query_start_loc) {
    const int64_t padding = query_start_loc->index(seq_lens.size(0));
    zero_rows(call.output, padding);
    for (int64_t row = padding; call.lse && row < call.lse->size(0); ++row)
      for (int64_t head = 0; head < call.lse->size(1); ++head) *call.lse->at<float>(row, head) = kHidden;
  }
  const std::vector<Task> tasks = make_tasks(call, seq_lens, query_start_loc);
  if (tasks.empty()) return;
  std::atomic<size_t> next = 0;
  const double elements_each = std::min(cost(call, tasks.front()) * double(call.key_width) / 2, 1e15);
  parallel_for(tasks.size(), int64_t(elements_each), [&](int64_t, int64_t) {
    std::vector<int64_t> listed;
    for (size_t index; (index = next++) < tasks.size();) {
      Task task = tasks[index];
      if (call.token_indices) list_tokens(*call.token_indices, task, listed);
      is_prefill(task, call.group) ? prefill::attend(call, task) : decode::attend(call, task);
    }
  });
}

void paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens,
                     std::optional<Tensor> query_start_loc, std::optional<float> scale, bool causal,
                     std::optional<int64_t> sliding_window, std::optional<int64_t> chunk_size,
                     std::optional<float> soft_cap, std::optional<Tensor> alibi_slopes, std::optional<Tensor> sinks,
                     std::optional<int64_t>, std::optional<Tensor> lse, std::string_view kv_cache_dtype,
                     std::string_view cache_layout, std::optional<Tensor> k_scale, std::optional<Tensor> v_scale,
                     std::optional<Tensor> k_scale_cache, std::optional<Tensor> v_scale_cache, Tensor output) {
  if (query.size(0) == 0 || query.size(1) == 0 || query.size(2) == 0) return;
  const Pages keys(key_cache, kv_cache_dtype, cache_layout, k_scale, k_scale_cache);
  const Attention call = {
      .query = query,
      .output = output,
      .block_table = block_table,
      .keys = keys,
      .values = Pages(value_cache, kv_cache_dtype, cache_layout, v_scale, v_scale_cache),
      .key_width = query.size(2),
      .value_width = output.size(2),
      .group = query.size(1) / keys.heads,
      .scale = scale.value_or(1 / std::sqrt(double(keys.width))),
      .causal = causal,
      .window = sliding_window.value_or(kUnlimited),
      .chunk = chunk_size.value_or(kUnlimited),
      .cap = soft_cap.value_or(0),
      .slopes = alibi_slopes,
      .sinks = sinks,
      .lse = lse,
  };
  attend(call, seq_lens, query_start_loc);
}

void mla_attention(Tensor query, Tensor cache, Tensor block_table, Tensor seq_lens, float scale, int64_t value_size,
                   std::optional<Tensor> query_start_loc, std::optional<Tensor> token_indices,
                   std::string_view kv_cache_dtype, std::optional<Tensor> k_scale, std::optional<Tensor> lse,
                   Tensor output) {
  if (query.size(0) == 0 || query.size(1) == 0) return;
  const bool is_mixed = kv_cache_dtype == "fp8_ds_mla";
  auto one_head = [&](int64_t width) {
    const int64_t sizes[] = {cache.size(0), cache.size(1), 1, width},
                  strides[] = {cache.stride(0), cache.stride(1), 0, cache.stride(2)};
    return Pages({cache.bytes, cache.dtype, cache.itemsize, 4, sizes, strides}, kv_cache_dtype, "flash", k_scale, {});
  };
  const Attention call = {
      .query = query,
      .output = output,
      .block_table = block_table,
      .keys = one_head(cache.size(2)),
      .values = one_head(is_mixed ? cache.size(2) : value_size),
      .key_width = query.size(2),
      .value_width = value_size,
      .group = query.size(1),
      .scale = scale,
      .lse = lse,
      .token_indices = token_indices,
      .is_latent = true,
      .is_mixed = is_mixed,
  };
  attend(call, seq_lens, query_start_loc);
}

}  // namespace

KERNPROOF_EXPORT(paged_attention)
KERNPROOF_EXPORT(mla_attention)

}  // namespace kernproof
