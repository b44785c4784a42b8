// Products of bfloat16 at twice the rate of float32, where the processor has them. Two numbers share a lane. The
// instruction reads a subnormal as zero and flushes a subnormal sum, so its users avoid it where that matters.
#pragma once

#include "vec/vec.h"

namespace kernproof {

// Both as bfloat16, which they must be exactly.
KERNPROOF_INLINE F32 pair_up(F32 low, F32 high) { return F32(U32(low) >> 16 | (U32(high) & 0xFFFF0000)); }

KERNPROOF_INLINE F32 round_and_pair_up(F32 low, F32 high) {
  return F32((U32(bfloat16_bits(low)) & 0xFFFF) | U32(bfloat16_bits(high)) << 16);
}

// Follows the least magnitude other than zero.
class LeastBFloat16 {
 public:
  KERNPROOF_INLINE void include(F32 pairs) { least_ = min(least_, U16(U16(pairs) + U16(pairs) - 1)); }

  KERNPROOF_INLINE bool is_below(float power_of_two) const {
    return lane_bits(I32(least_ < uint16_t((std::bit_cast<uint32_t>(power_of_two) >> 15) - 1)) != 0);
  }

 private:
  U16 least_ = ~U16{};
};

// In whole vectors of elements.
inline bool has_subnormal(const BFloat16* run, int64_t count) {
  LeastBFloat16 least;
  for (int64_t i = 0; i < count; i += 2 * kLanes) least.include(read_unaligned<F32>(run + i));
  return least.is_below(0x1p-126f);
}

}  // namespace kernproof
