// kv_gather.
#include "export.h"
#include "kv_pages.h"
#include "parallel.h"

namespace kernproof {
namespace {

// The entries of the block table from `begin` up to `end`, counted row by row.
template <class T>
void gather_blocks(const Pages& pages, bool is_copy, const Tensor& block_table, const Tensor& seq_lens,
                   const Tensor& out, int64_t begin, int64_t end) {
  const int64_t token_bytes = pages.heads * pages.width * sizeof(T);
  const bool has_dense_tokens = out.stride(3) == 1 && (pages.heads == 1 || out.stride(2) == pages.width);
  const bool copies_tokens = is_copy && has_dense_tokens && pages.has_dense_tokens();
  const bool copies_blocks =
      copies_tokens && pages.data.place == token_bytes && out.stride(1) == pages.heads * pages.width;
  Staging<T> staging(pages.width, out.stride(3));
  std::vector<char> scratch = pages.scratch();
  for (int64_t entry = begin; entry < end; ++entry) {
    const int64_t sequence = entry / block_table.size(1), column = entry % block_table.size(1);
    const int64_t first = column * pages.size,
                  live = std::clamp<int64_t>(seq_lens.index(sequence) - first, 0, pages.size);
    Slot slot = {live ? block_table.index(sequence, column) : 0, 0, 0};
    if (copies_blocks && live) {
      std::memcpy(out.at<T>(sequence, first), pages.data.at(slot), live * token_bytes);
      slot.place = live;
    }
    for (; slot.place < pages.size; ++slot.place) {
      const bool is_live = slot.place < live;
      slot.head = 0;
      if (is_live && copies_tokens) {
        std::memcpy(out.at<T>(sequence, first + slot.place), pages.data.at(slot), token_bytes);
        continue;
      }
      for (; slot.head < pages.heads; ++slot.head) {
        T* head = out.at<T>(sequence, first + slot.place, slot.head);
        if (is_live) {
          read_head(pages, slot, staging.writable(head), scratch.data());
        } else {
          std::memset(staging.writable(head), 0, pages.width * sizeof(T));
        }
        staging.commit(head, pages.width);
      }
    }
  }
}

void kv_gather(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, std::optional<DType>,
               std::string_view kv_cache_dtype, std::string_view cache_layout, std::optional<Tensor> k_scale,
               std::optional<Tensor> v_scale, std::optional<Tensor> k_scale_cache, std::optional<Tensor> v_scale_cache,
               Tensor key, Tensor value) {
  const Pages keys(key_cache, kv_cache_dtype, cache_layout, k_scale, k_scale_cache);
  const Pages values(value_cache, kv_cache_dtype, cache_layout, v_scale, v_scale_cache);
  const int64_t elements = keys.size * keys.heads * keys.width;
  if (elements == 0) return;
  const bool is_copy = key.dtype == key_cache.dtype;
  with_float_type(key.dtype, [&]<class T> {
    parallel_for(block_table.size(0) * block_table.size(1), 2 * elements, [&](int64_t begin, int64_t end) {
      gather_blocks<T>(keys, is_copy, block_table, seq_lens, key, begin, end);
      gather_blocks<T>(values, is_copy, block_table, seq_lens, value, begin, end);
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(kv_gather)

}  // namespace kernproof
