// Pairwise coupling, a row to each lane.
#include "common/coupling.h"

#include "cpu/core/bindings.h"

using namespace gpusvm;

namespace {

using V = Vec<double>;
constexpr Index L = kLanes<double>, kTaskRows = 64;

struct LaneMath : VectorMath {
  static V exp(V x) { return xsimd::exp(x); }
  static V where(V::batch_bool_type mask, V x, V y) { return xsimd::select(mask, x, y); }
  static bool any(V::batch_bool_type mask) { return xsimd::any(mask); }
};

void couple_rows(Array<const double, 2> values, Array<const int, 1> rank,
                 Array<const double, 2> terms, double limit, bool iterate, Array<double, 2> out) {
  const Index n = out.shape(0), k = out.shape(1), n_pairs = k * (k - 1) / 2;
  if (Index(values.size()) != n * n_pairs || Index(terms.size()) != 2 * n_pairs ||
      Index(rank.size()) != k) {
    throw nb::value_error("expected a value and two terms for each pair of classes");
  }
  const auto some_rows = [&](Index task, int) {
    const Buffer<V> room(k * (k + 2));
    for (Index first = task * kTaskRows; first < std::min(n, (task + 1) * kTaskRows); first += L) {
      const Index count = std::min(L, n - first);
      double lanes[L];
      const auto value = [&](Index pair) {  // spare lanes repeat the last row
        for (Index i = 0; i < L; ++i) lanes[i] = values(first + std::min(i, count - 1), pair);
        return load(lanes);
      };
      couple<V, LaneMath>(k, rank.data(), terms.data(), limit, iterate, value, room.data());
      for (Index c = 0; c < k; ++c) {
        room[rank(c)].store_unaligned(lanes);
        for (Index i = 0; i < count; ++i) out(first + i, c) = lanes[i];
      }
    }
  };
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(n, kTaskRows), n * k * k < 50'000 ? 1 : max_threads(), some_rows);
  });
}

}  // namespace

void bind_coupling(nb::module_ module) { module.def("couple", couple_rows); }
