// What this processor can run. Built for the baseline, so that it loads anywhere.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <xsimd/xsimd.hpp>

NB_MODULE(MODULE_NAME, module) {
  module.def("simd_levels", [] {
    std::vector<std::string> levels{"baseline"};
    const auto has = xsimd::available_architectures();
    if (has.fma3_avx2) levels.push_back("avx2");
    if (has.avx512bw && has.avx512dq && has.avx512cd) levels.push_back("avx512");
    return levels;
  });
}
