// Worker threads that lend a hand when they can.
//
// OpenMP's limit is obeyed, so threadpoolctl and joblib control the thread count, but its teams are
// not used. A team waits for every member, which on a busy machine costs a scheduler tick for each
// of SMO's thousands of short loops, and GNU's hangs in a forked child.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace gpusvm {

using Clock = std::chrono::steady_clock;

inline thread_local bool in_parallel_loop = false;

inline int max_threads() {
  if (in_parallel_loop) return 1;
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return std::max(1, int(std::thread::hardware_concurrency()));
#endif
}

class Pool {
 public:
  // Never destroyed, so that exit need not join the workers. A forked child starts a new one.
  static Pool& instance() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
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
