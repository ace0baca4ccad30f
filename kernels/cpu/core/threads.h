// Parallel loops that run without the GIL and stop on Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

#include "cpu/core/callback.h"
#include "cpu/core/pool.h"

namespace gpusvm {

using Index = std::int64_t;

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. That
// would abort the process, so the thread waits here for the end instead.
inline void take_gil(PyThreadState* released) {
  struct Parking {
    bool unwinding = true;
    ~Parking() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } parking;
  PyEval_RestoreThread(released);
  parking.unwinding = false;
}

// One native call without the GIL. Long loops ask `stopped()`; `run_released` raises the cause.
class Job {
 public:
  // For short work that must not be left half done.
  enum Uninterrupted { kUninterrupted };
  explicit Job(Uninterrupted) : next_check_(Clock::time_point::max()) {}
  explicit Job(PyThreadState* released) : released_(released) {}

  GPUSVM_OUTLINE bool stopped() {
    if (std::this_thread::get_id() == caller_ && Clock::now() > next_check_) {
      take_gil(released_);
      if (!stopped_ && PyErr_CheckSignals() != 0) {
        fail(std::make_exception_ptr(nanobind::python_error()));
      }
      PyEval_SaveThread();
      next_check_ = Clock::now() + kCheckEvery;
    }
    return stopped_.load(std::memory_order_relaxed);
  }

  // Calls body(task, thread) for each task in [0, count), on at most `threads` threads.
  GPUSVM_OUTLINE void parallel_for(Index count, int threads, Callback<void(Index, int)> body) {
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

  void fail(std::exception_ptr error) {
    if (!stopped_.exchange(true)) error_ = error;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr std::chrono::milliseconds kCheckEvery{100};

  PyThreadState* released_ = nullptr;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_ = Clock::now() + kCheckEvery;
  std::atomic<bool> stopped_{false};
  std::exception_ptr error_;
};

// Calls body(job) with the GIL released.
GPUSVM_OUTLINE void run_released(Callback<void(Job&)> body) {
  PyThreadState* const released = PyEval_SaveThread();
  Job job(released);
  try {
    body(job);
  } catch (...) {
    job.fail(std::current_exception());
  }
  take_gil(released);
  job.rethrow();
}

}  // namespace gpusvm
