// Element types, and the few scalar conversions that have no instruction everywhere.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#define KERNPROOF_INLINE inline __attribute__((always_inline))
#define KERNPROOF_INLINE_LAMBDA __attribute__((always_inline))

namespace kernproof {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

enum class DType {
  kBool,
  kInt8,
  kUInt8,
  kInt32,
  kInt64,
  kFloat32,
  kHalf,
  kBFloat16,
  kE4M3,
  kE4M3Fnuz,
  kE5M2,
  kE8M0,
  kOther
};

constexpr int64_t ceil_div(int64_t count, int64_t by) { return (count + by - 1) / by; }

template <class To>
KERNPROOF_INLINE To read_unaligned(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
KERNPROOF_INLINE void write_unaligned(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace kernproof
