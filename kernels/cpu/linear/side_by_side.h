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
  struct Row {
    Floats signed_cost, share;
  };
  const X& x;
  Floats* w;
  Row* rows;
  bool squared;

  void prefetch(const Item& near, const Item& far) const {
    x.prefetch(near.row), x.prefetch_offset(far.row);
    prefetch_line(&rows[near.row].signed_cost), prefetch_line(&rows[near.row].share);
  }
  bool steady() const { return squared; }
  double error(const Violations& seen) const { return 2 * seen.highest; }

  bool visit(const Item& it, double slack, Violations& seen) const {
    const Floats zero(0.0f), cost = rows[it.row].signed_cost, share = rows[it.row].share;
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
    rows[it.row].share = moved;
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
  job.parallel_for(groups, max_threads(), [&](Index group, int) {
    const Index first = problems * group / groups, count = problems * (group + 1) / groups - first;
    const Buffer<Vec<float>> w(x.n_columns + 1);
    const Buffer<typename Rule::Row> rows(n);
    std::fill_n(w.data(), x.n_columns + 1, Vec<float>(0.0f));
    float lanes[kLanes<float>] = {};
    for (Index i = 0; i < n; ++i) {
      for (Index k = 0; k < count; ++k) lanes[k] = values[(first + k) * n + i];
      rows[i] = {load(lanes), 0.0f};
    }
    Rule rule{{}, x, w.data(), rows.data(), squared};
    auto items = in_order;
    std::fill_n(passes + first, count, sweep(job, items, rule, tol, max_passes, seed).passes);
    for (Index i = 0; i < n; ++i) {
      rows[i].share.store_unaligned(lanes);
      for (Index k = 0; k < count; ++k) values[(first + k) * n + i] = lanes[k];
    }
  });
}

}  // namespace gpusvm::linear
