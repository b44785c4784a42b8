// kv_gather.
#include "export.h"
#include "kv_pages.h"
#include "parallel.h"

namespace kernproof {
namespace {

// The entries of the block table from `begin` up to `end`, counted row by row.
template <class T>
void gather_blocks(Pages pages, bool has_same_dtype, const Tensor& block_table, const Tensor& seq_lens,
                   const Tensor& out, int64_t begin, int64_t end) {
  pages.merge_heads(out);
  const int64_t columns = block_table.size(1), head_bytes = pages.width * sizeof(T);
  const bool is_copy = has_same_dtype && pages.is_dense() && out.stride(3) == 1;
  const Copier copy(2 * out.size(0) * out.size(1) * pages.heads * head_bytes >= kStreamFrom);
  Staging<T> staging(pages.width, out.stride(3));
  std::vector<char> scratch = pages.scratch();
  for (int64_t entry = begin; entry < end; ++entry) {
    const int64_t sequence = entry / columns, column = entry % columns, first = column * pages.size;
    const int64_t live = seq_lens.index(sequence) - first, block = live > 0 ? block_table.index(sequence, column) : 0;
    const int64_t next_block = live > pages.size ? block_table.index(sequence, column + 1) : block;
    for (int64_t place = 0; place < pages.size; ++place) {
      for (int64_t head = 0; head < pages.heads; ++head) {
        T* to = out.at<T>(sequence, first + place, head);
        const Slot slot = {block, place, head};
        const Slot next = place + 1 < pages.size ? Slot{block, place + 1, head} : Slot{next_block, 0, head};
        if (place >= live) {
          std::memset(staging.writable(to), 0, head_bytes);
        } else if (is_copy) {
          copy(to, pages.data.at(slot), head_bytes, pages.data.at(next));
        } else {
          if (pages.is_dense()) prefetch_bytes(pages.data.at(next), pages.bytes);
          read_head(pages, slot, staging.writable(to), scratch.data());
        }
        staging.commit(to, pages.width);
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
  const bool has_same_dtype = key.dtype == key_cache.dtype;
  with_float_type(key.dtype, [&]<class T> {
    parallel_for(block_table.size(0) * block_table.size(1), 2 * elements, [&](int64_t begin, int64_t end) {
      gather_blocks<T>(keys, has_same_dtype, block_table, seq_lens, key, begin, end);
      gather_blocks<T>(values, has_same_dtype, block_table, seq_lens, value, begin, end);
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(kv_gather)

}  // namespace kernproof
