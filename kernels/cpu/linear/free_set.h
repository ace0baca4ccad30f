// Exact steps among the dual variables that lie strictly within their bounds. Coordinate descent
// soon finds most bounds, but is slow within this free set, which is small when the rows are short.
#pragma once

#include "cpu/linear/solve.h"

namespace gpusvm::linear {

struct FreeVariable {
  Index row;
  double *value, low, high, gradient;
};

// As in backends/linear_protocol.py.
struct FreeSetPlan {
  double max_size, at_once, visit, row_product, factor_call, factor_square, factor_cube;

  double products(double size) const { return size * size * row_product / 2; }
  double factor(double size) const {
    return factor_call + size * size * (factor_square + size * factor_cube);
  }
};

// Lowers gradient'd + d'Kd / 2 over the box, and adds d to the values. Each Newton step ends at the
// first bound, whose variable then leaves. Returns the cost, K's included: at most about `budget`.
GPUSVM_OUTLINE double step_to_bounds(Job& job, const std::vector<double>& K,
                                     const FreeSetPlan& plan, std::vector<FreeVariable>& free,
                                     double budget) {
  const Index size = free.size();
  std::vector<double> ridge, step;
  std::vector<Index> left(size);
  std::iota(left.begin(), left.end(), 0);
  double spent = plan.products(size);
  for (; !left.empty() && spent < budget && !job.stopped(); spent += plan.factor(left.size())) {
    ridge.clear(), step.clear();
    for (const Index a : left) {
      // Where the rows are dependent, so small a ridge sends the step on to a bound.
      ridge.push_back(1e-10 * K[a * size + a] + 1e-200), step.push_back(-free[a].gradient);
    }
    const auto entry = [&](Index i, Index j) { return K[left[i] * size + left[j]]; };
    Cholesky(job, left.size(), entry, ridge.data()).solve(step.data());
    double length = 1;
    Index blocking = -1;
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (!std::isfinite(step[i])) length = 0;
      const FreeVariable& v = free[left[i]];
      const double room = (step[i] > 0 ? v.high : v.low) - *v.value;
      if (std::abs(room) < length * std::abs(step[i])) length = room / step[i], blocking = i;
    }
    for (std::size_t i = 0; i < left.size() && length > 0; ++i) {
      FreeVariable& v = free[left[i]];
      *v.value = std::clamp(*v.value + length * step[i], v.low, v.high);
      if (Index(i) == blocking) *v.value = step[i] > 0 ? v.high : v.low;
      v.gradient -= length * (v.gradient + ridge[i] * step[i]);
    }
    if (blocking < 0) break;
    left.erase(left.begin() + blocking);
  }
  return spent;
}

// The same for K = X X', and adds X'd to w.
template <typename X>
GPUSVM_OUTLINE double solve_free_set(Job& job, const X& x, const FreeSetPlan& plan,
                                     std::vector<FreeVariable>& free, double* w, double budget) {
  const Index size = free.size();
  std::vector<double> K(size * size), dense(x.width()), start(size);
  for (Index a = 0; a < size; ++a) {
    x.add(free[a].row, 1, dense.data());
    for (Index b = 0; b <= a; ++b)
      K[a * size + b] = K[b * size + a] = x.dot(free[b].row, dense.data());
    x.add(free[a].row, -1, dense.data());
    start[a] = *free[a].value;
  }
  const double spent = step_to_bounds(job, K, plan, free, budget);
  for (Index a = 0; a < size; ++a) x.add(free[a].row, *free[a].value - start[a], w);
  return spent;
}

}  // namespace gpusvm::linear
