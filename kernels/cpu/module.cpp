// The compiled module for one instruction set. Each part has a source file of its own and
// becomes a submodule. They are linked into one library so that they share its thread pool.
#include <nanobind/nanobind.h>

#include "cpu/core/pool.h"

namespace nb = nanobind;

void bind_kernels(nb::module_);
void bind_blas(nb::module_);
void bind_cosine(nb::module_);
void bind_coupling(nb::module_);
void bind_linear(nb::module_);
void bind_matvec(nb::module_);
void bind_affine(nb::module_);
void bind_rounded(nb::module_);
void bind_votes(nb::module_);
void bind_text(nb::module_);

NB_MODULE(MODULE_NAME, module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold a model until the process ends
  module.def("obey", [](nb::capsule limit) {
    gpusvm::thread_limit = reinterpret_cast<int (*)()>(limit.data());
  });
  bind_kernels(module.def_submodule("kernels"));
  bind_blas(module.def_submodule("blas"));
  bind_cosine(module.def_submodule("cosine"));
  bind_coupling(module.def_submodule("coupling"));
  bind_linear(module.def_submodule("linear"));
  bind_matvec(module.def_submodule("matvec"));
  bind_affine(module.def_submodule("affine"));
  bind_rounded(module.def_submodule("rounded"));
  bind_votes(module.def_submodule("votes"));
  bind_text(module.def_submodule("text"));
}
