// Pairwise coupling, a row to each lane. gpusvm/backends/coupling.py states the method.
#include <nanobind/ndarray.h>

#include <numeric>

#include "cpu/core/simd.h"

namespace nb = nanobind;
using namespace gpusvm;

namespace {

using V = Vec<double>;
constexpr Index kTaskRows = 64;

// `Q` arrives with the pairwise probabilities, k by k, and `p` gets the result.
void couple_lanes(Index k, V* Q, V* p, V* Qp) {
  for (Index j = 0; j < k; ++j) {
    V squares(0);
    for (Index i = 0; i < k; ++i) squares += Q[i * k + j] * Q[i * k + j];
    p[j] = 1.0 / k, Qp[j] = squares;
  }
  for (Index i = 0; i < k; ++i) {
    Q[i * k + i] = Qp[i];
    for (Index j = 0; j < i; ++j) Q[i * k + j] = Q[j * k + i] = -Q[i * k + j] * Q[j * k + i];
  }
  for (Index i = 0; i < k; ++i)
    Qp[i] = std::accumulate(Q + i * k, Q + (i + 1) * k, V(0)) / double(k);

  for (Index sweep = 0; sweep < std::max<Index>(100, k); ++sweep) {
    V pQp = std::inner_product(p, p + k, Qp, V(0)), worst(0), total(1);
    for (Index t = 0; t < k; ++t) worst = xsimd::max(worst, xsimd::abs(Qp[t] - pQp));
    const auto running = worst >= 0.005 / k;
    if (xsimd::none(running)) return;
    for (Index t = 0; t < k; ++t) {
      const V before = Qp[t];
      const V step = xsimd::select(running, (pQp / total - before) / Q[t * k + t], V(0));
      for (Index j = 0; j < k; ++j) Qp[j] += step * Q[t * k + j];
      pQp += step * (before + Qp[t]), total += step, p[t] += step;
    }
    for (Index t = 0; t < k; ++t) p[t] /= total, Qp[t] /= total;
  }
}

void couple(nb::ndarray<const double, nb::ndim<3>, nb::c_contig, nb::device::cpu> pairwise,
            nb::ndarray<double, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
  constexpr Index L = kLanes<double>;
  const Index k = out.shape(0), n = out.shape(1);
  if (Index(pairwise.size()) != k * k * n) throw nb::value_error("wrong output shape");
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(n, kTaskRows), n * k * k < 50'000 ? 1 : max_threads(),
                     [&](Index task, int) {
                       const Buffer<V> room(k * k + 2 * k);
                       V *Q = room.data(), *p = Q + k * k;
                       for (Index first = task * kTaskRows;
                            first < std::min(n, (task + 1) * kTaskRows); first += L) {
                         const Index count = std::min(L, n - first);
                         double lanes[L];
                         for (Index entry = 0; entry < k * k; ++entry) {
                           // Spare lanes repeat the last row.
                           const double* from = pairwise.data() + entry * n + first;
                           for (Index lane = 0; lane < L; ++lane)
                             lanes[lane] = from[std::min(lane, count - 1)];
                           Q[entry] = load(lanes);
                         }
                         couple_lanes(k, Q, p, p + k);
                         for (Index t = 0; t < k; ++t) {
                           p[t].store_unaligned(lanes);
                           std::copy_n(lanes, count, out.data() + t * n + first);
                         }
                       }
                     });
  });
}

}  // namespace

void bind_coupling(nb::module_ module) { module.def("couple", couple); }
