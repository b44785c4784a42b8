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
  const Flow flow = {.streams = out.stride(3) == 1 && 4 * out.nbytes() >= kStreamFrom};  // keys and values
  Staging<T> staging(pages.width, out.stride(3));
  std::vector<char> scratch = pages.scratch(), runs(pages.is_dense() ? 0 : kTokensAtOnce * pages.bytes);
  for (int64_t entry = begin; entry < end; ++entry) {
    const int64_t sequence = entry / columns, column = entry % columns, first = column * pages.size;
    const int64_t left = seq_lens.index(sequence) - first, live = std::clamp<int64_t>(left, 0, pages.size);
    const int64_t block = live ? block_table.index(sequence, column) : 0;
    const int64_t next_block = left > pages.size ? block_table.index(sequence, column + 1) : block;

    // Meanwhile it fetches as many bytes from `next`.
    auto write = [&](int64_t place, int64_t head, const char* from, const char* next) KERNPROOF_INLINE_LAMBDA {
      T *const place_in_out = out.at<T>(sequence, first + place, head), *const to = staging.writable(place_in_out);
      if (has_same_dtype) {
        copy_run(to, from, head_bytes, next, flow);
      } else {
        prefetch_bytes(next, pages.bytes);
        decode_head(pages, {block, place, head}, from, to, scratch.data(), flow);
      }
      staging.commit(place_in_out, pages.width);
    };
    for (int64_t place = 0; pages.is_dense() && place < live; ++place) {
      for (int64_t head = 0; head < pages.heads; ++head) {
        const Slot next = place + 1 < pages.size ? Slot{block, place + 1, head} : Slot{next_block, 0, head};
        write(place, head, pages.data.at({block, place, head}), pages.data.at(next));
      }
    }
    for (int64_t head = 0; !pages.is_dense() && head < pages.heads; ++head) {
      const char* const next =
          pages.data.at(head + 1 < pages.heads ? Slot{block, 0, head + 1} : Slot{next_block, 0, 0});
      for (int64_t place = 0; place < live; ++place) {
        if (place % kTokensAtOnce == 0) {
          pages.move_tokens<false>({block, place, head}, std::min<int64_t>(kTokensAtOnce, live - place), runs.data(),
                                   pages.bytes);
        }
        write(place, head, &runs[place % kTokensAtOnce * pages.bytes], next + place * pages.bytes);
      }
    }
    for (int64_t place = live; place < pages.size; ++place) {
      for (int64_t head = 0; head < pages.heads; ++head) {
        T* const to = out.at<T>(sequence, first + place, head);
        std::memset(staging.writable(to), 0, head_bytes);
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
