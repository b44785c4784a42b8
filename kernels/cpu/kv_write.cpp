// kv_write.
#include "export.h"
#include "parallel.h"

namespace kernproof {
namespace {

template <class Bits>
void copy_token(const Tensor& source, int64_t token, const Tensor& cache, int64_t block, int64_t place) {
  const int64_t heads = source.size(1), width = source.size(2);
  const bool dense_heads = source.stride(2) == 1 && cache.stride(3) == 1;
  if (dense_heads && source.stride(1) == width && cache.stride(2) == width) {
    std::memcpy(cache.at<Bits>(block, place), source.at<Bits>(token), heads * width * sizeof(Bits));
    return;
  }
  for (int64_t head = 0; head < heads; ++head) {
    const Bits* from = source.at<Bits>(token, head);
    Bits* to = cache.at<Bits>(block, place, head);
    if (dense_heads) {
      std::memcpy(to, from, width * sizeof(Bits));
    } else {
      for (int64_t i = 0; i < width; ++i) to[i * cache.stride(3)] = from[i * source.stride(2)];
    }
  }
}

void kv_write(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slots) {
  const int64_t size = key_cache.size(1), elements = key.size(1) * key.size(2);
  if (elements == 0) return;
  const auto copy = key.itemsize == 2 ? copy_token<uint16_t> : copy_token<uint32_t>;
  parallel_for(key.size(0), 2 * elements, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t slot = slots.index(token);
      if (slot < 0) continue;
      copy(key, token, key_cache, slot / size, slot % size);
      copy(value, token, value_cache, slot / size, slot % size);
    }
  });
}

}  // namespace

KERNPROOF_EXPORT(kv_write)

}  // namespace kernproof
