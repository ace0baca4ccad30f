// Dual coordinate descent in float32 for several hinge or squared-hinge problems on the same
// sparse rows, one a lane. It gives a start for dual.h's sweeps, which alone decide convergence.
//
// Layout: a feature's weights fill one vector, so a pass over a row's entries serves every lane.
// Order:  the problems that share a vector follow from their number, never from the threads.
#pragma once

#include "cpu/linear/dual.h"

namespace gpusvm::linear {

// A row's variable is its dual over its signed cost, so that the hinge's bound is exactly 1.
template <typename X>
struct SideBySideRule : PlainRule {
  using Floats = Vec<float>;
  struct Item {
    Index row;
    float norm2;
  };
  const X& x;
  Floats* w;
  Floats* rows;  // for each, its signed cost and then its share
  bool squared;

  void prefetch(const Item& near, const Item& far) const {
    x.prefetch(near.row), x.prefetch_offset(far.row);
    prefetch_line(rows + 2 * near.row), prefetch_line(rows + 2 * near.row + 1);
  }
  bool steady() const { return squared; }
  double error(const Violations& seen) const { return 2 * seen.highest; }

  bool visit(const Item& it, double slack, Violations& seen) const {
    const Floats zero(0.0f), cost = rows[2 * it.row], share = rows[2 * it.row + 1];
    const Floats bound(squared ? HUGE_VALF : 1.0f);
    const float ridge = squared ? 0.5f : 1e-30f, bias = float(x.bias);
    Floats* const weights = w;
    const Floats z = x.sum(it.row, [=](Index j, double v) { return float(v) * weights[j]; }) +
                     bias * weights[x.n_columns];
    const Floats slope = xsimd::select(cost == zero, Floats(HUGE_VALF),
                                       xsimd::select(cost < zero, -z, z) - 1.0f + ridge * share);
    const auto held = ((share == zero) & (slope >= zero)) | ((share == bound) & (slope <= zero));
    if (xsimd::all(held)) {
      return xsimd::any(xsimd::abs(slope) <= Floats(float(squared ? 0.03 * slack : slack)));
    }
    const Floats violation = xsimd::select(held, zero, slope);
    seen.add(xsimd::reduce_max(xsimd::abs(violation)));
    const Floats moved =
        xsimd::clip(share - violation / (xsimd::abs(cost) * it.norm2 + ridge), zero, bound);
    const Floats step = cost * (moved - share);
    x.each(it.row, [=](Index j, double v) { weights[j] += float(v) * step; });
    weights[x.n_columns] += bias * step;
    rows[2 * it.row + 1] = moved;
    return true;
  }
};

// `values` is (problems, rows). It holds each cost times its target, and receives the shares.
template <typename X>
void sweep_side_by_side(Job& job, const X& x, bool squared, Index problems, float* values,
                        double tol, double max_passes, std::uint64_t seed, double* passes) {
  using Rule = SideBySideRule<X>;
  const Index n = x.n_rows, groups = ceil_div(problems, kLanes<float>);
  std::vector<typename Rule::Item> in_order(n);
  for (Index i = 0; i < n; ++i) in_order[i] = {i, float(x.norm2(i))};
  // One block for all threads, whose own heaps would keep theirs after the fit has moved on.
  const Index threads = std::min<Index>(groups, max_threads()), width = x.n_columns + 1;
  const Buffer<Vec<float>> scratch(threads * (width + 2 * n));
  job.parallel_for(groups, threads, [&](Index group, int thread) {
    const Index first = problems * group / groups, count = problems * (group + 1) / groups - first;
    Vec<float>*const w = &scratch[thread * (width + 2 * n)], *const rows = w + width;
    std::fill_n(w, width, Vec<float>(0.0f));
    float lanes[kLanes<float>] = {};
    for (Index i = 0; i < n; ++i) {
      for (Index k = 0; k < count; ++k) lanes[k] = values[(first + k) * n + i];
      rows[2 * i] = load(lanes), rows[2 * i + 1] = 0.0f;
    }
    Rule rule{{}, x, w, rows, squared};
    auto items = in_order;
    std::fill_n(passes + first, count, sweep(job, items, rule, tol, max_passes, seed).passes);
    for (Index i = 0; i < n; ++i) {
      rows[2 * i + 1].store_unaligned(lanes);
      for (Index k = 0; k < count; ++k) values[(first + k) * n + i] = lanes[k];
    }
  });
}

}  // namespace gpusvm::linear
