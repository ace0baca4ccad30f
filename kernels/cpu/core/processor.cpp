// What this processor can run, and on how many threads. Built for the baseline, so that it loads
// anywhere, and small, so that it is loaded by the time that threadpoolctl looks for it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "cpu/core/levels.h"

namespace {

// joblib and Dask limit their workers through OpenMP's variable.
int default_threads() {
  const char* const asked = std::getenv("OMP_NUM_THREADS");
  if (const int count = asked ? std::atoi(asked) : 0; count > 0) return count;
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, int(std::thread::hardware_concurrency()));
}

const int kDefaultThreads = default_threads();
// One for each thread, as in OpenMP, so that threads which set and restore it do not interfere.
thread_local int own_limit = 0;

}  // namespace

// threadpoolctl knows this library by the symbol.
extern "C" NB_EXPORT int gpusvm_thread_limit() { return own_limit ? own_limit : kDefaultThreads; }

NB_MODULE(MODULE_NAME, module) {
  module.def("simd_levels", &gpusvm::simd_levels);
  module.def("thread_limit", &gpusvm_thread_limit);
  module.def("set_thread_limit", [](int count) { own_limit = std::max(count, 1); });
  module.def("limit_function",
             [] { return nanobind::capsule(reinterpret_cast<void*>(gpusvm_thread_limit)); });
}
