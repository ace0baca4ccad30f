// Parallel loops that obey OpenMP's thread limit, survive a fork and stop on Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace gpusvm {

using Index = std::int64_t;

// GNU OpenMP's pool does not survive a fork: a child that asked for a team would wait for ever.
inline bool forked = false;
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

inline int max_threads() {
#ifdef _OPENMP
  if (!forked && !omp_in_parallel()) return omp_get_max_threads();
#endif
  return 1;
}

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
    std::atomic<int> joined{0}, busy{0};
#pragma omp parallel num_threads(threads)
    {
      const int thread = joined++;
      ++busy;
      try {
        for (Index task; (task = next++) < count && !stopped();) body(task, thread);
      } catch (...) {
        fail(std::current_exception());
      }
      --busy;
      // Only the caller sees signals, so it keeps looking while others finish long tasks.
      if (std::this_thread::get_id() == caller_) {
        const auto patience = Clock::now() + std::chrono::milliseconds(2);
        while (busy > 0 && !stopped()) {
          if (Clock::now() > patience) std::this_thread::sleep_for(std::chrono::microseconds(100));
        }
      }
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  using Clock = std::chrono::steady_clock;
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
