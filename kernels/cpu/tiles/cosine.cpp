// Cosines in place, for Fourier features. NumPy's float64 cosine is not vectorised.
#include <nanobind/ndarray.h>

#include "cpu/core/simd.h"

namespace nb = nanobind;
using namespace gpusvm;

namespace {

constexpr double kTwoPi = 6.283185307179586;
constexpr Index kTaskEntries = 1 << 15;

// cos(a) = sin(x) for an x within pi/2 of zero, where Taylor's series to x^19 errs by 3e-16.
GPUSVM_INLINE Vec<double> cosine(Vec<double> angle) {
  const auto turns = angle * (1 / kTwoPi);
  const auto x = (0.25 - xsimd::abs(turns - xsimd::nearbyint(turns))) * kTwoPi;
  const auto square = x * x;
  Vec<double> sum(-1 / 121645100408832000.0);
#pragma GCC unroll 9
  for (double factorial : {355687428096000.0, -1307674368000.0, 6227020800.0, -39916800.0, 362880.0,
                           -5040.0, 120.0, -6.0, 1.0})
    sum = xsimd::fma(sum, square, Vec<double>(1 / factorial));
  return sum * x;
}

void cosines(nb::ndarray<double, nb::c_contig, nb::device::cpu> angles) {
  constexpr int L = kLanes<double>;
  double* const data = angles.data();
  const Index size = angles.size(), whole = size - size % L;
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(whole, kTaskEntries), max_threads(), [&](Index task, int) {
      const Index stop = std::min(whole, (task + 1) * kTaskEntries);
      for (Index i = task * kTaskEntries; i < stop; i += L)
        cosine(load(data + i)).store_unaligned(data + i);
    });
  });
  double rest[L] = {};
  std::copy(data + whole, data + size, rest);
  cosine(load(rest)).store_unaligned(rest);
  std::copy_n(rest, size - whole, data + whole);
}

}  // namespace

void bind_cosine(nb::module_ module) {
  module.def("cosines", cosines, nb::arg("angles").noconvert());
}
