// What this processor can run. Built for the baseline, so that it loads anywhere.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/core/levels.h"

NB_MODULE(MODULE_NAME, module) { module.def("simd_levels", &gpusvm::simd_levels); }
