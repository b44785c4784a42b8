// Copies and conversions of contiguous runs as short as one head.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "vec/vec.h"

namespace kernproof {

// So many tokens of a block are moved at once: enough to transpose bytes.
constexpr int kTokensAtOnce = 16;

// Writes of more bytes than this would push each other out of the processor's caches anyway.
constexpr int64_t kStreamFrom = 8 << 20;

KERNPROOF_INLINE void prefetch_bytes(const void* from, int64_t count) {
  for (int64_t line = 0; line < count; line += 64) __builtin_prefetch(static_cast<const char*>(from) + line);
}

// Copies whole cache lines without reading the target first, if `streams` and the instruction set can.
// Meanwhile it fetches as many bytes from `next`, whose place the processor could not guess.
class Copier {
 public:
  explicit Copier(bool streams) : streams_(streams) {}

  KERNPROOF_INLINE void operator()(void* to, const void* from, int64_t count, const void* next) const {
    char* target = static_cast<char*>(to);
    const char* source = static_cast<const char*>(from);
    [[maybe_unused]] const bool streams = streams_ && reinterpret_cast<uintptr_t>(to) % 64 == 0;
    int64_t done = 0;
    for (; done + 64 <= count; done += 64) {
      __builtin_prefetch(static_cast<const char*>(next) + done);
#if defined(__SSE2__)
      if (streams) {
        for (int i = 0; i < 64; i += 16) {
          _mm_stream_si128(reinterpret_cast<__m128i*>(target + done + i), read_unaligned<__m128i>(source + done + i));
        }
        continue;
      }
#endif
      for (size_t i = 0; i < 64; i += sizeof(I8))
        write_unaligned(target + done + i, read_unaligned<I8>(source + done + i));
    }
    if (done < count) std::memcpy(target + done, source + done, count - done);
  }

  bool streams() const { return streams_; }

#if defined(__SSE2__)
  ~Copier() { _mm_sfence(); }
#endif

 private:
  bool streams_;
};

// to[i] = convert(from[i]), a vector at a time.
template <class From, class To, class Convert>
KERNPROOF_INLINE void convert_run(const From* from, To* to, int64_t count, Convert convert) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, convert(load(from + i)));
  if (i < count) store(to + i, convert(load(from + i, count - i)), count - i);
}

// Exact where the types agree, and rounded to nearest even where they do not.
template <class From, class To>
KERNPROOF_INLINE void cast_run(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    convert_run(from, to, count, [](F32 x) KERNPROOF_INLINE_LAMBDA { return x; });
  }
}

// Widening a float16 is one instruction, so fp8 is quickest read by way of it. e5m2 is a float16's high byte, and e4m3
// moved into one reads this many times too small.
constexpr float kE4M3OverHalf = 256;

KERNPROOF_INLINE void fp8_to_half(const int8_t* __restrict codes, Half* __restrict to, int64_t count, bool is_e5m2) {
  if (is_e5m2) {
    for (int64_t i = 0; i < count; ++i) to[i].bits = uint16_t(codes[i] << 8);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    // The sign lands in bit 14 too. This clears it, or sets it where an all-ones magnitude, the NaN, carries into it.
    const uint16_t shifted = uint16_t(codes[i] << 7);
    to[i].bits = shifted ^ (uint16_t(shifted + 0x80) & 0x4000);
  }
}

}  // namespace kernproof
