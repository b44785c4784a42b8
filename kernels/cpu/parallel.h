// Work sharing on torch's OpenMP pool.
#pragma once

#include <omp.h>

#include <exception>

#include "types.h"

namespace kernproof {

// Below this many elements per thread, waking the pool costs more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(begin, end) once per thread, on even shares of [0, count). An item costs about `elements_each`.
template <class Body>
void parallel_for(int64_t count, int64_t elements_each, Body&& body) {
  if (count <= 0) return;
  const double worthwhile = double(count) * double(elements_each) / kElementsPerThread;
  const int threads = int(std::min({worthwhile, double(count), double(omp_get_max_threads())}));
  if (threads <= 1) return body(int64_t(0), count);

  std::exception_ptr failure;
  // The whole team always starts: libgomp ends and recreates its threads whenever the team's size changes.
#pragma omp parallel
  {
    const int64_t thread = omp_get_thread_num(), sharing = std::min(threads, omp_get_num_threads());
    try {
      if (thread < sharing) body(count * thread / sharing, count * (thread + 1) / sharing);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kernproof
