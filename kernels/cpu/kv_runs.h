// Copies and conversions of contiguous runs as short as one head.
#pragma once

#include "pairs.h"

namespace kernproof {

// So many tokens of a block are moved at once: enough to transpose bytes.
constexpr int kTokensAtOnce = 16;

// Writes of more bytes than this would push each other out of the processor's caches anyway.
constexpr int64_t kStreamFrom = 12 << 20;

KERNPROOF_INLINE void prefetch_bytes(const void* from, int64_t count) {
  for (int64_t line = 0; line < count; line += 64) __builtin_prefetch(static_cast<const char*>(from) + line);
}

KERNPROOF_INLINE void prefetch_for_writing(const void* to, int64_t count) {
  for (int64_t line = 0; line < count; line += 64) __builtin_prefetch(static_cast<const char*>(to) + line, 1, 2);
}

KERNPROOF_INLINE bool is_line_aligned(const void* place) { return reinterpret_cast<uintptr_t>(place) % 64 == 0; }

// Copies whole cache lines without reading the target first, if `streams` and the instruction set can.
// Meanwhile it fetches as many bytes from `next`, whose place the processor could not guess.
class Copier {
 public:
  explicit Copier(bool streams) : streams_(streams) {}

  KERNPROOF_INLINE void operator()(void* to, const void* from, int64_t count, const void* next) const {
    char* target = static_cast<char*>(to);
    const char* source = static_cast<const char*>(from);
    const bool streams = streams_ && is_line_aligned(to);
    int64_t done = 0;
    for (; done + 64 <= count; done += 64) {
      __builtin_prefetch(static_cast<const char*>(next) + done);
      for (size_t i = 0; i < 64; i += sizeof(I8)) {
        const I8 bytes = read_unaligned<I8>(source + done + i);
        streams ? stream(target + done + i, bytes) : write_unaligned(target + done + i, bytes);
      }
    }
    if (done < count) std::memcpy(target + done, source + done, count - done);
  }

  bool streams() const { return streams_; }

  ~Copier() { end_streaming(); }

 private:
  bool streams_;
};

// to[i] = convert(from[i]), a vector at a time.
template <class From, class To, class Convert>
KERNPROOF_INLINE void convert_run(const From* from, To* to, int64_t count, Convert convert, bool streams = false) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    store_two(to + i, convert(load(from + i)), convert(load(from + i + kLanes)), streams);
  }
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

// Of sign-extended codes.
template <class Codes>
KERNPROOF_INLINE Codes fp8_as_half(Codes codes, bool is_e5m2) {
  // The sign lands in bit 14 too. This clears it, or sets it where an all-ones magnitude, the NaN, carries into it.
  return is_e5m2 ? codes << 8 : codes << 7 ^ (((codes << 7) + 0x80) & 0x4000);
}

KERNPROOF_INLINE U16 load_fp8_as_half(const int8_t* codes, bool is_e5m2) {
  return fp8_as_half(U16(widen_signed_bytes(read_unaligned<Vector<int8_t, 2 * kLanes>>(codes))), is_e5m2);
}

KERNPROOF_INLINE void fp8_to_half(const int8_t* codes, Half* to, int64_t count, bool is_e5m2) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) write_unaligned(to + i, load_fp8_as_half(codes + i, is_e5m2));
  for (; i < count; ++i) to[i].bits = uint16_t(fp8_as_half(uint32_t(codes[i]), is_e5m2));
}

}  // namespace kernproof
