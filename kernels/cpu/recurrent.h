// What the recurrent layers share: a ragged batch whose states lie in slots.
#pragma once

#include <optional>
#include <vector>

#include "floats.h"
#include "kv_runs.h"
#include "tensor.h"

namespace kernproof {

struct Sequence {
  int64_t first, count, slot;
  bool has_state;
};

// Those that have tokens and a slot. Calls pad(row) for every row that is not theirs.
template <class Pad>
std::vector<Sequence> live_sequences(const Tensor& slots, const Tensor& starts, const std::optional<Tensor>& has_state,
                                     int64_t rows, Pad&& pad) {
  std::vector<Sequence> sequences;
  int64_t done = 0;
  for (int64_t b = 0; b < slots.size(0); ++b) {
    const int64_t first = starts.index(b), end = starts.index(b + 1), slot = slots.index(b);
    if (slot < 0 || end == first) continue;
    while (done < first) pad(done++);
    sequences.push_back({first, end - first, slot, !has_state || *has_state->at<uint8_t>(b)});
    done = end;
  }
  while (done < rows) pad(done++);
  return sequences;
}

template <class T>
KERNPROOF_INLINE void read_floats(const T* from, int64_t step, float* to, int64_t count) {
  if (step == 1) return cast_run(from, to, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min<int64_t>(count - i, kLanes);
    T gathered[kLanes] = {};
    for (int lane = 0; lane < lanes; ++lane) gathered[lane] = from[(i + lane) * step];
    lanes == kLanes ? store(to + i, load(gathered)) : store(to + i, load(gathered), lanes);
  }
}

// It reads `from` up to a whole vector.
template <class T>
KERNPROOF_INLINE void write_floats(const float* from, T* to, int64_t step, int64_t count) {
  if (step == 1) return cast_run(from, to, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    T rounded[kLanes];
    store(rounded, load(from + i));
    for (int lane = 0; lane < std::min<int64_t>(count - i, kLanes); ++lane) to[(i + lane) * step] = rounded[lane];
  }
}

}  // namespace kernproof
