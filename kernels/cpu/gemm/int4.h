// 4-bit codes to floats, in whichever order an instruction set gives them most cheaply. x is put in the same order.
#pragma once

#include <array>

#include "gemm/tile.h"

namespace kernproof::gemm {

// The low and the high bytes of -15 to 16 as bfloat16. Such small integers are exact, so two byte lookups give them.
inline constexpr auto kSmallIntegerBytes = [] {
  std::array<std::array<uint8_t, 32>, 2> bytes = {};
  for (int i = 0; i < 32; ++i) {
    const auto bits = std::bit_cast<uint32_t>(float(i - 15));
    bytes[0][i] = uint8_t(bits >> 16), bytes[1][i] = uint8_t(bits >> 24);
  }
  return bytes;
}();

// Turns a chunk of 32 codes (16 bytes) into code - zero point, exactly.
class Int4Decoder {
 public:
  static constexpr int kChunk = 32;
  static constexpr int kVectors = kChunk / kLanes;

#if defined(KERNPROOF_AVX2)
  // Which of a chunk's codes comes out at `place`.
  static constexpr int code_at(int place) {
    return place / 16 * 16 + place % 4 * 4 + place / 8 % 2 * 2 + place / 4 % 2;
  }

  explicit KERNPROOF_INLINE Int4Decoder(int zero_point)
      : Int4Decoder(kSmallIntegerBytes[0].data() + 15 - zero_point, kSmallIntegerBytes[1].data() + 15 - zero_point) {}
  // Or into any 16 bfloat16, given their bytes.
  KERNPROOF_INLINE Int4Decoder(const uint8_t* low, const uint8_t* high)
      : low_(both_halves(low)), high_(both_halves(high)) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[kVectors]) const {
    const auto codes = __m256i((U32(both_halves(bytes)) >> U32{0, 0, 0, 0, 4, 4, 4, 4}) & 0x0F0F0F0F);
    const __m256i low = _mm256_shuffle_epi8(low_, codes), high = _mm256_shuffle_epi8(high_, codes);
    const U32 first = U32(_mm256_unpacklo_epi8(low, high)), second = U32(_mm256_unpackhi_epi8(low, high));
    values[0] = F32(first << 16), values[1] = F32(first & 0xFFFF0000);
    values[2] = F32(second << 16), values[3] = F32(second & 0xFFFF0000);
  }

 private:
  static KERNPROOF_INLINE __m256i both_halves(const void* from) {
    return _mm256_broadcastsi128_si256(read_unaligned<__m128i>(from));
  }

  __m256i low_, high_;
#elif defined(KERNPROOF_NEON)
  static constexpr int code_at(int place) { return place / 8 * 8 + place % 4 * 2 + place / 4 % 2; }

  explicit KERNPROOF_INLINE Int4Decoder(int zero_point)
      : Int4Decoder(kSmallIntegerBytes[0].data() + 15 - zero_point, kSmallIntegerBytes[1].data() + 15 - zero_point) {}
  KERNPROOF_INLINE Int4Decoder(const uint8_t* low, const uint8_t* high) : low_(vld1q_u8(low)), high_(vld1q_u8(high)) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[kVectors]) const {
    const U8 pairs = read_unaligned<U8>(bytes), even = pairs & 15, odd = pairs >> 4;
    unrolled<2>([&](auto half) KERNPROOF_INLINE_LAMBDA {
      const U8 codes = half ? vzip2q_u8(even, odd) : vzip1q_u8(even, odd);
      const U8 low = vqtbl1q_u8(low_, codes), high = vqtbl1q_u8(high_, codes);
      const U32 first = U32(vzip1q_u8(low, high)), second = U32(vzip2q_u8(low, high));
      values[4 * half] = F32(first << 16), values[4 * half + 1] = F32(first & 0xFFFF0000);
      values[4 * half + 2] = F32(second << 16), values[4 * half + 3] = F32(second & 0xFFFF0000);
    });
  }

 private:
  U8 low_, high_;
#else
  static constexpr int code_at(int place) {
    return place / (2 * kLanes) * 2 * kLanes + place % kLanes * 2 + place / kLanes % 2;
  }

  explicit KERNPROOF_INLINE Int4Decoder(int zero_point) : zero_point_(splat(float(zero_point))) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&values)[kVectors]) const {
    unrolled<kVectors / 2>([&](auto i) KERNPROOF_INLINE_LAMBDA {
      const I32 pairs = load(static_cast<const uint8_t*>(bytes) + i * kLanes);
      values[2 * i] = of_low_nibble(pairs), values[2 * i + 1] = of_low_nibble(pairs >> 4);
    });
  }

 private:
  KERNPROOF_INLINE F32 of_low_nibble(I32 codes) const {
#if defined(KERNPROOF_AVX512)
    return look_up(to_floats(kLaneNumbers) - zero_point_, codes);
#else
    return to_floats(codes & 15) - zero_point_;
#endif
  }

  F32 zero_point_;
#endif
};

#if defined(KERNPROOF_BFLOAT16_DOT)
// The same as pairs of bfloat16, for a chunk of 32 or 128 codes. A lookup of words reads five bits of each.
template <int Codes>
class Int4PairDecoder {
 public:
  explicit KERNPROOF_INLINE Int4PairDecoder(int zero_point) : table_(read_unaligned<U16>(&kTables[zero_point])) {}

  KERNPROOF_INLINE void decode(const void* bytes, F32 (&cells)[Codes / 32]) const {
    if constexpr (Codes == 32) {
      const U32 repeated = U32(_mm512_broadcast_i32x4(read_unaligned<__m128i>(bytes)));
      cells[0] = look_up(repeated >> U32{0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12});
    } else {
      I32 codes = read_unaligned<I32>(bytes);
      keep_in_register(codes);
      unrolled<4>([&](auto i) KERNPROOF_INLINE_LAMBDA { cells[i] = look_up(U32(codes) >> 4 * i); });
    }
  }

  // Puts a chunk of x in the decoder's order.
  static KERNPROOF_INLINE void reorder(const BFloat16* from, float* to) {
    [&]<int... L>(std::integer_sequence<int, L...>) KERNPROOF_INLINE_LAMBDA {
      for (int i = 0; i < Codes / 32; ++i) {
        const U16 words = read_unaligned<U16>(from + 32 * i);
        const auto quarters = std::bit_cast<std::array<Vector<uint16_t, 8>, 4>>(
            __builtin_shufflevector(words, words, (L % 8 * 4 + L / 8)...));
        for (int quarter = 0; quarter < 4; ++quarter)
          write_unaligned(to + quarter * Codes / 8 + 4 * i, quarters[quarter]);
      }
    }(std::make_integer_sequence<int, 32>());
  }

 private:
  alignas(64) static constexpr auto kTables = [] {
    std::array<std::array<uint16_t, 32>, 16> tables = {};
    for (int zero_point = 0; zero_point < 16; ++zero_point)
      for (int i = 0; i < 32; ++i) tables[zero_point][i] = std::bit_cast<uint32_t>(float(i % 16 - zero_point)) >> 16;
    return tables;
  }();

  KERNPROOF_INLINE F32 look_up(U32 codes) const {
    return F32(_mm512_permutexvar_epi16(__m512i(codes), __m512i(table_)));
  }

  U16 table_;
};
#endif

// Puts a chunk of floats in the decoder's order. No order mixes values from two pairs of vectors.
KERNPROOF_INLINE void to_decoded_order(float* chunk) {
  for (int i = 0; i < Int4Decoder::kChunk; i += 2 * kLanes) {
    const F32 first = load(chunk + i), second = load(chunk + i + kLanes);
    [&]<int... L>(std::integer_sequence<int, L...>) KERNPROOF_INLINE_LAMBDA {
      store(chunk + i, __builtin_shufflevector(first, second, Int4Decoder::code_at(L)...));
      store(chunk + i + kLanes, __builtin_shufflevector(first, second, Int4Decoder::code_at(kLanes + L)...));
    }(std::make_integer_sequence<int, kLanes>());
  }
}

}  // namespace kernproof::gemm
