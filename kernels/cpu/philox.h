// Philox4x32-10: random bits as a function of a key and a counter.
#pragma once

#include <array>
#include <cstdint>

namespace kernproof {

// In [0, 1): the first 53 bits of each half.
inline std::array<double, 2> uniforms(uint64_t key, uint64_t counter) {
  uint32_t key0 = key, key1 = key >> 32, a = counter, b = counter >> 32, c = 0, d = 0;
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(a) * 0xD2511F53, second = uint64_t(c) * 0xCD9E8D57;
    a = uint32_t(second >> 32) ^ b ^ key0, b = second;
    c = uint32_t(first >> 32) ^ d ^ key1, d = first;
    key0 += 0x9E3779B9, key1 += 0xBB67AE85;
  }
  return {double(uint64_t(a) << 21 | b >> 11) * 0x1p-53, double(uint64_t(c) << 21 | d >> 11) * 0x1p-53};
}

}  // namespace kernproof
