// Scratch memory for vectors.
#pragma once

#include <vector>

#include "vec/vec.h"

namespace kernproof {

// Zeros, aligned for vectors.
class Floats {
 public:
  explicit Floats(int64_t count) : vectors_(ceil_div(count, kLanes)) {}
  float* at(int64_t index = 0) { return reinterpret_cast<float*>(vectors_.data()) + index; }

 private:
  struct Aligned {
    F32 lanes;
  };
  std::vector<Aligned> vectors_;
};

}  // namespace kernproof
