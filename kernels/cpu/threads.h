// Parallel loops that run without the GIL and stop on Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

#include "pool.h"

namespace gpusvm {

using Index = std::int64_t;

// One native call without the GIL. Long loops ask `stopped()`; `run_released` raises the cause.
class Job {
 public:
  // For short work that must not be left half done.
  enum Uninterrupted { kUninterrupted };
  explicit Job(Uninterrupted) : next_check_(Clock::time_point::max()) {}
  Job() = default;

  bool stopped() {
    if (std::this_thread::get_id() == caller_ && Clock::now() > next_check_) {
      nanobind::gil_scoped_acquire gil;
      if (!stopped_ && PyErr_CheckSignals() != 0) {
        fail(std::make_exception_ptr(nanobind::python_error()));
      }
      next_check_ = Clock::now() + kCheckEvery;
    }
    return stopped_.load(std::memory_order_relaxed);
  }

  // Calls body(task, thread) for each task in [0, count), on at most `threads` threads.
  template <typename Body>
  void parallel_for(Index count, int threads, Body&& body) {
    threads = int(std::min<Index>({threads, max_threads(), count}));
    if (threads <= 1) {
      for (Index task = 0; task < count && !stopped(); ++task) body(task, 0);
      return;
    }
    std::atomic<Index> next{0};
    const auto work = [&](int thread) {
      in_parallel_loop = true;
      try {
        for (Index task; (task = next++) < count && !stopped();) body(task, thread);
      } catch (...) {
        fail(std::current_exception());
      }
      in_parallel_loop = false;
    };
    // Only the caller sees signals, so it keeps looking while others finish long tasks.
    Pool::instance().share(threads - 1, std::cref(work), [&] { stopped(); });
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr std::chrono::milliseconds kCheckEvery{100};

  void fail(std::exception_ptr error) {
    if (!stopped_.exchange(true)) error_ = error;
  }

  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_ = Clock::now() + kCheckEvery;
  std::atomic<bool> stopped_{false};
  std::exception_ptr error_;
};

// Calls body(job) with the GIL released.
template <typename Body>
void run_released(Body&& body) {
  Job job;
  {
    nanobind::gil_scoped_release released;
    body(job);
  }
  job.rethrow();
}

}  // namespace gpusvm
