// Copies and conversions of contiguous runs as short as one head.
#pragma once

#include "formats.h"

namespace kernproof {

// So many tokens of a block are moved at once: enough to transpose bytes.
constexpr int kTokensAtOnce = 16;

// Meanwhile it fetches as many bytes from `next`, whose place the processor could not guess.
KERNPROOF_INLINE void copy_run(void* to, const void* from, int64_t count, const void* next, Flow flow) {
  char* target = static_cast<char*>(to);
  const char* source = static_cast<const char*>(from);
  int64_t done = 0;
  for (; done + 64 <= count; done += 64) {
    prefetch_bytes(next, 1, done);
    for (size_t i = 0; i < 64; i += sizeof(I8)) flow.put(target + done + i, read_unaligned<I8>(source + done + i));
  }
  if (done < count) std::memcpy(target + done, source + done, count - done);
}

// to[i] = convert(from[i]), a vector at a time.
template <class From, class To, class Convert>
KERNPROOF_INLINE void convert_run(const From* from, To* to, int64_t count, Convert convert, Flow flow = {}) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    store_two(to + i, convert(load(from + i)), convert(load(from + i + kLanes)), flow);
  }
  for (; i + kLanes <= count; i += kLanes) store(to + i, convert(load(from + i)));
  if (i < count) store(to + i, convert(load(from + i, count - i)), count - i);
}

// Exact where the types agree, and rounded to nearest even where they do not.
template <class From, class To>
KERNPROOF_INLINE void cast_run(const From* from, To* to, int64_t count, Flow flow = {}) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    convert_run(from, to, count, [](F32 x) KERNPROOF_INLINE_LAMBDA { return x; }, flow);
  }
}

KERNPROOF_INLINE void fp8_to_half(const int8_t* codes, Half* to, int64_t count, bool is_e5m2) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) write_unaligned(to + i, load_fp8_as_half(codes + i, is_e5m2));
  for (; i < count; ++i) to[i].bits = uint16_t(fp8_as_half(uint32_t(codes[i]), is_e5m2));
}

}  // namespace kernproof
