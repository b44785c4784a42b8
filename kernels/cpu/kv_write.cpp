// kv_write.
#include "export.h"
#include "kv_pages.h"
#include "parallel.h"
#include "quantize.h"

namespace kernproof {
namespace {

struct Int4 : Int8 {
  static constexpr float kMax = 7;
  static KERNPROOF_INLINE I32 encode(F32 value) { return Int8::encode(min(splat(kMax), max(splat(-8.0f), value))); }
};

// Under the caller's scale, or under one of the head's own if the cache keeps those.
template <class Format, class T>
void quantize_head(const Pages& pages, Slot slot, const T* from, int8_t* codes, int64_t ahead) {
  if (!pages.own_scales.base)
    return quantize_saturating<Format>(from, codes, pages.width, pages.static_scale(slot.head), ahead);
  const float scale = dynamic_scale<Format>(amax_bits(from, pages.width));
  write_unaligned(pages.own_scales.at(slot), scale);
  quantize_in_range<Format>(from, codes, pages.width, scale, ahead);
}

template <class T>
void quantize_nvfp4(const Pages& pages, Slot slot, const T* from, int8_t* codes) {
  const float global_scale = pages.static_scale(slot.head);
  char* block_scales = pages.own_scales.at(slot);
  for (int64_t start = 0; start < pages.width; start += kNvfp4Block) {
    I32 top = {};
    for (int i = 0; i < kNvfp4Block; i += kLanes) top = max(top, I32(abs(load(from + start + i))));
    const F32 amax = F32(splat(reduce_max(top)));
    const I32 scale_code = E4M3::encode(amax / global_scale / E2M1::kMax + amax * 0.0f);
    const F32 scale = E4M3::decode(scale_code);
    *block_scales++ = char(scale_code[0]);
    convert_run(from + start, codes + start, kNvfp4Block,
                [&](F32 x) KERNPROOF_INLINE_LAMBDA { return E2M1::encode(x / global_scale / scale) & (scale > 0.0f); });
  }
}

// The next token's head lies `ahead` bytes on.
template <class T>
void write_head(const Pages& pages, Slot slot, const T* from, int64_t ahead, char* scratch) {
  char* to = pages.writable(slot, scratch);
  int8_t* codes = reinterpret_cast<int8_t*>(pages.is_packed() ? scratch : to);
  switch (pages.stored) {
    case Stored::kFloat32: cast_run(from, reinterpret_cast<float*>(to), pages.width); break;
    case Stored::kHalf: cast_run(from, reinterpret_cast<Half*>(to), pages.width); break;
    case Stored::kBFloat16: cast_run(from, reinterpret_cast<BFloat16*>(to), pages.width); break;
    case Stored::kInt8: quantize_head<Int8>(pages, slot, from, codes, ahead); break;
    case Stored::kE4M3: quantize_head<E4M3>(pages, slot, from, codes, ahead); break;
    case Stored::kE5M2:
      quantize_saturating<E5M2>(from, codes, pages.width, pages.static_scale(slot.head), ahead);
      break;
    case Stored::kInt4: quantize_head<Int4>(pages, slot, from, codes, ahead); break;
    case Stored::kNvfp4: quantize_nvfp4(pages, slot, from, codes); break;
  }
  if (pages.is_packed()) {
    for (int64_t i = 0, count = pages.bytes; i < count; ++i) to[i] = char((codes[2 * i] & 15) | codes[2 * i + 1] << 4);
  }
  pages.commit(slot, scratch);
}

template <class T>
void write_tokens(const Tensor& source, Pages pages, bool has_same_dtype, const Tensor& slots, int64_t begin,
                  int64_t end) {
  pages.merge_heads(source);
  const bool is_copy = has_same_dtype && pages.is_dense() && source.stride(2) == 1;
  const Copier copy(2 * source.size(0) * pages.heads * pages.bytes >= kStreamFrom);
  Staging<T> staging(pages.width, source.stride(2));
  std::vector<char> scratch = is_copy ? std::vector<char>() : pages.scratch();
  for (int64_t token = begin; token < end; ++token) {
    const int64_t number = slots.index(token);
    if (number < 0) continue;
    for (Slot slot = {number / pages.size, number % pages.size, 0}; slot.head < pages.heads; ++slot.head) {
      const T *from = source.at<T>(token, slot.head), *next = source.at<T>(std::min(token + 1, end - 1), slot.head);
      if (is_copy) {
        copy(pages.data.at(slot), from, pages.bytes, next);
      } else {
        write_head(pages, slot, staging.read(from, pages.width), (next - from) * int64_t(sizeof(T)), scratch.data());
      }
    }
  }
}

void kv_write(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slots,
              std::string_view kv_cache_dtype, std::string_view cache_layout, std::optional<Tensor> k_scale,
              std::optional<Tensor> v_scale, std::optional<Tensor> k_scale_cache, std::optional<Tensor> v_scale_cache) {
  const Pages keys(key_cache, kv_cache_dtype, cache_layout, k_scale, k_scale_cache);
  const Pages values(value_cache, kv_cache_dtype, cache_layout, v_scale, v_scale_cache);
  if (keys.heads == 0 || (keys.width == 0 && !k_scale_cache)) return;
  const bool has_same_dtype = key.dtype == key_cache.dtype;
  with_float_type(key.dtype, [&]<class T> {
    parallel_for(key.size(0), 2 * keys.heads * keys.width, [&](int64_t begin, int64_t end) {
      write_tokens<T>(key, keys, has_same_dtype, slots, begin, end);
      write_tokens<T>(value, values, has_same_dtype, slots, begin, end);
    });
  });
}

}  // namespace

KERNPROOF_EXPORT(kv_write)

}  // namespace kernproof
