// Work sharing on torch's OpenMP pool.
#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <span>
#include <vector>

#include "vec/vec.h"

namespace kernproof {

// Below this many elements per thread, waking the pool costs more than it saves.
constexpr int64_t kElementsPerThread = 16384;

inline int threads_for(int64_t count, int64_t elements_each) {
  const double worthwhile = double(count) * double(elements_each) / kElementsPerThread;
  return int(std::min({worthwhile, double(count), double(omp_get_max_threads())}));
}

// Calls body(begin, end) once per thread, on even shares of [0, count). An item costs about `elements_each`.
template <class Body>
void parallel_for(int64_t count, int64_t elements_each, Body&& body) {
  if (count <= 0) return;
  const int threads = threads_for(count, elements_each);
  if (threads <= 1) return body(int64_t(0), count), end_streaming();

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
    end_streaming();
  }
  if (failure) std::rethrow_exception(failure);
}

// A thread's way to even shares of some items. When its own is done it helps with the others, as cores differ in speed.
class Work {
 public:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Work(std::span<Share> shares, int64_t own, int64_t longest) : longest(longest), shares_(shares), own_(own) {}

  // Moves `begin` and `end` on to at most so many items, if any are left.
  bool take(int64_t most) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(own_ + i) % shares_.size()];
      if (share.next >= share.end) continue;
      begin = share.next.fetch_add(most), end = std::min(begin + most, share.end);
      if (begin < end) return true;
    }
    return false;
  }

  bool is_shared() const { return shares_.size() > 1; }

  const int64_t longest;  // of the shares
  int64_t begin = 0, end = 0;

 private:
  std::span<Share> shares_;
  int64_t own_;
};

// Calls body(work) on this thread.
template <class Body>
void work_alone(int64_t begin, int64_t end, Body&& body) {
  Work::Share all = {begin, end};
  body(Work({&all, 1}, 0, end - begin));
}

// Calls body(work) once per thread, for [0, count).
template <class Body>
void share_out(int64_t count, int64_t elements_each, Body&& body) {
  if (count <= 0) return;
  const int64_t threads = std::max(threads_for(count, elements_each), 1);
  std::vector<Work::Share> shares(threads);
  for (int64_t i = 0; i < threads; ++i) shares[i].next = count * i / threads, shares[i].end = count * (i + 1) / threads;
  parallel_for(threads, kElementsPerThread,
               [&](int64_t own, int64_t) { body(Work(shares, own, ceil_div(count, threads))); });
}

}  // namespace kernproof
