// Worker threads that lend a hand when they can.
//
// OpenMP is not used. Its teams wait for every member, which on a busy machine costs a scheduler
// tick for each of SMO's thousands of short loops. GNU's hang in a forked child, and on macOS a
// second copy of its library ends the process.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace gpusvm {

using Clock = std::chrono::steady_clock;

inline thread_local bool in_parallel_loop = false;

// The calling thread's limit, which processor.cpp keeps. backends/native.py connects the two.
inline int (*thread_limit)() = [] { return 1; };

inline int max_threads() { return in_parallel_loop ? 1 : thread_limit(); }

class Pool {
 public:
  // Never destroyed, so that exit need not join the workers. A forked child starts a new one.
  static Pool& instance() {
    static Pool* pool = new Pool;
#ifndef _WIN32
    [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
    return *pool;
  }

  // Calls work(0) here, and work(1), work(2), ... on those of `helpers` workers that arrive before
  // it returns. Then waits for them, calling idle() meanwhile. `work` must not throw.
  template <typename Idle>
  void share(int helpers, const std::function<void(int)>& work, Idle&& idle) {
    const std::unique_lock owner(owner_, std::try_to_lock);
    if (!owner) return work(0);  // another call has the cores
    {
      const std::lock_guard lock(mutex_);
      hire(helpers);
      work_ = &work, joined_ = 0, vacancies_ = helpers;
    }
    wake_.notify_all();
    work(0);
    {
      const std::lock_guard lock(mutex_);
      vacancies_ = 0;
    }
    if (spin_until([&] { return busy_ == 0; })) return;
    std::unique_lock lock(mutex_);
    while (!done_.wait_for(lock, std::chrono::milliseconds(50), [&] { return busy_ == 0; })) {
      lock.unlock(), idle(), lock.lock();
    }
  }

 private:
  // Sleeping and waking takes longer than most pauses between loops last.
  template <typename Ready>
  static bool spin_until(Ready&& ready) {
    const auto end = Clock::now() + std::chrono::microseconds(500);
    while (!ready()) {
      if (Clock::now() > end) return false;
      std::this_thread::yield();
    }
    return true;
  }

  void hire(int count) {
    try {
      for (; hired_ < count; ++hired_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // No more threads are allowed; those there are will do the work.
    }
  }

  void serve() {
    const auto wanted = [&] { return vacancies_ > 0; };
    for (;;) {
      spin_until(wanted);
      std::unique_lock lock(mutex_);
      wake_.wait(lock, wanted);
      --vacancies_, ++busy_;
      const int number = ++joined_;
      lock.unlock();
      (*work_)(number);
      lock.lock();
      if (--busy_ == 0) done_.notify_one();
    }
  }

  std::mutex owner_, mutex_;
  std::condition_variable wake_, done_;
  const std::function<void(int)>* work_ = nullptr;
  std::atomic<int> vacancies_{0}, busy_{0};
  int hired_ = 0, joined_ = 0;
};

}  // namespace gpusvm
