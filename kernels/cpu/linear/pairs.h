// Two-level coordinate descent for the one-class dual (Chou, Lin and Lin, 2020): minimise
// |w|^2 / 2 for w = X' beta, where each beta lies between zero and its cost, and their sum is
// fixed.
#pragma once

#include "cpu/linear/dual.h"
#include "cpu/linear/products.h"

namespace gpusvm::linear {

using Ranked = std::pair<double, Index>;  // a gradient and its row

// Lists the active rows that can take weight and those that can give it, and drops the others.
// Returns how many of each list come first, the worst violator leading.
GPUSVM_OUTLINE Index rank_violators(const double* cost, const double* beta, double lowest,
                                    double highest, std::vector<Ranked>& active,
                                    std::vector<Ranked>& takers, std::vector<Ranked>& givers) {
  takers.clear(), givers.clear();
  Index kept = 0;
  for (const auto [gradient, i] : active) {
    const bool takes = beta[i] < cost[i] && gradient < highest;
    const bool gives = beta[i] > 0 && gradient > lowest;
    if (takes) takers.push_back({gradient, i});
    if (gives) givers.push_back({-gradient, i});
    if (takes || gives) active[kept++].second = i;
  }
  active.resize(kept);
  const Index pairs = std::min<Index>({kept / 8 + 1, Index(takers.size()), Index(givers.size())});
  for (auto* side : {&takers, &givers}) {
    std::nth_element(side->begin(), side->begin() + pairs - 1, side->end());
    std::sort(side->begin(), side->begin() + pairs);
  }
  return pairs;
}

// Each pass computes the gradients, and then moves weight between the worst violators, pair by
// pair.
template <typename X>
Outcome sweep_pairs(Job& job, const X& x, const double* cost, double* beta, double* w, double tol,
                    double max_passes) {
  std::vector<Ranked> active, takers, givers;
  std::vector<double> scratch(x.width());
  double visits = 0, recheck_at = 0;
  bool whole = true;
  while (visits < max_passes * x.n_rows && !job.stopped()) {
    if (whole) {
      active.clear();
      for (Index i = 0; i < x.n_rows; ++i) {
        if (cost[i] > 0) active.push_back({0, i});
      }
    }
    const Index count = active.size(), chunks = chunk_count(x.entries() / x.n_rows * count, 64);
    job.parallel_for(chunks, max_threads(), [&](Index chunk, int) {
      for (Index s = count * chunk / chunks; s < count * (chunk + 1) / chunks; ++s) {
        active[s].first = x.dot(active[s].second, w);
      }
    });
    visits += std::max(count, x.n_rows / 1000 + 1);
    double lowest = kInfinity, highest = -kInfinity;  // of the rows that can take, and can give
    for (const auto& [gradient, i] : active) {
      if (beta[i] < cost[i]) lowest = std::min(lowest, gradient);
      if (beta[i] > 0) highest = std::max(highest, gradient);
    }
    const double error = highest - lowest;
    if (whole && !(error > tol)) return {visits / x.n_rows, error <= tol};
    if (whole) recheck_at = std::max(tol, 0.01 * error);
    if ((whole = !(error > recheck_at))) continue;

    const Index pairs = rank_violators(cost, beta, lowest, highest, active, takers, givers);
    for (Index p = 0; p < pairs && takers[p].first < -givers[p].first; ++p) {
      const Index i = takers[p].second, j = givers[p].second;
      const double slope = x.dot(j, w) - x.dot(i, w);
      visits += 4;
      if (!(slope > 0)) continue;
      x.add(i, 1, scratch.data());
      const double curvature = x.norm2(i) + x.norm2(j) - 2 * x.dot(j, scratch.data());
      x.add(i, -1, scratch.data());
      const double room = cost[i] - beta[i];
      const double step = std::min({slope / std::max(curvature, 1e-300), room, beta[j]});
      beta[i] = step == room ? cost[i] : beta[i] + step, beta[j] -= step;
      x.add(i, step, w), x.add(j, -step, w);
    }
  }
  return {visits / x.n_rows, false};
}

}  // namespace gpusvm::linear
