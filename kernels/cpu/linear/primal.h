// Primal coordinate descent with shrinking on the quadratic model of an L1-penalised loss
// (Yuan, Ho and Lin, 2012): min over v of g'(v - w) + (v - w)'H(v - w) / 2 + sum penalty |v|.
#pragma once

#include <numeric>

#include "cpu/linear/dual.h"

namespace gpusvm::linear {

// H as a stored matrix.
struct StoredHessian {
  const double* H;
  Index width;
  std::vector<double> product = std::vector<double>(width);  // H (v - w)

  double times_step(Index j) const { return product[j]; }
  void move(Index j, double step) {
    const double* line = H + j * width;
    for (Index l = 0; l < width; ++l) product[l] += step * line[l];
  }
};

// H = X' diag(curvature) X, from the rows of X'. The column after the last is the constant `bias`.
template <typename Columns>
struct FactoredHessian {
  const Columns& columns;
  double bias;
  const double* curvature;
  // curvature * X (v - w)
  std::vector<double> product = std::vector<double>(columns.n_columns);

  double times_step(Index j) const {
    if (j < columns.n_rows) return columns.dot(j, product.data());
    return bias * std::accumulate(product.begin(), product.end(), 0.0);
  }
  void move(Index j, double step) {
    const auto add = [to = product.data(), d = curvature, step](Index i, double x) {
      to[i] += step * x * d[i];
    };
    if (j < columns.n_rows) return columns.each(j, add);
    for (Index i = 0; i < columns.n_columns; ++i) add(i, bias);
  }
};

template <typename Hessian>
struct LassoRule : PlainRule {
  Hessian hessian;
  const double *gradient, *diagonal, *penalty;
  double* v;

  void prefetch(Index, Index) const {}
  bool steady() const { return false; }
  double error(const Violations& seen) const { return seen.total; }

  bool visit(Index j, double slack, Violations& seen) {
    const double slope = gradient[j] + hessian.times_step(j);
    if (v[j] == 0 && std::abs(slope) <= penalty[j]) return penalty[j] - std::abs(slope) <= slack;
    seen.add(slope + std::copysign(penalty[j], v[j] != 0 ? v[j] : -slope));
    const double free = v[j] - slope / diagonal[j];
    const double size = std::abs(free) - penalty[j] / diagonal[j];
    const double moved = size > 0 ? std::copysign(size, free) : 0;
    if (moved != v[j]) hessian.move(j, moved - v[j]);
    v[j] = moved;
    return true;
  }
};

template <typename Hessian>
Outcome sweep_columns(Job& job, LassoRule<Hessian> rule, Index width, double tol, double max_passes,
                      std::uint64_t seed) {
  // A zero weight with a small gradient waits for the next model.
  std::vector<Index> items;
  for (Index j = 0; j < width; ++j) {
    if (rule.v[j] != 0 || std::abs(rule.gradient[j]) > 0.9 * rule.penalty[j]) items.push_back(j);
  }
  return sweep(job, items, rule, tol, max_passes, seed);
}

}  // namespace gpusvm::linear
