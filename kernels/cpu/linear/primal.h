// Primal coordinate descent with shrinking on the quadratic model of an L1-penalised loss
// (Yuan, Ho and Lin, 2012): min over v of g'(v - w) + (v - w)'H(v - w) / 2 + sum penalty |v|,
// plus l2 v^2 / 2 for each weight that has a penalty.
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

// As FactoredHessian, for the weights of all classes end to end. Each row's change in its decision
// values counts relative to their mean, weighted by the curvature.
template <typename Columns>
class CoupledHessian {
 public:
  CoupledHessian(const Columns& columns, double bias, const double* curvature, Index classes)
      : columns_(columns),
        curvature_(curvature),
        n_(columns.n_columns),
        width_(columns.n_rows + (bias != 0)),
        change_(classes * n_),
        mean_(n_),
        inverse_total_(n_, 1e-300),
        constant_(n_, bias) {
    for (Index k = 0; k < classes; ++k) {
      for (Index i = 0; i < n_; ++i) inverse_total_[i] += curvature[k * n_ + i];
    }
    for (double& total : inverse_total_) total = 1 / total;
  }

  double times_step(Index weight) const {
    const Index j = weight % width_, at = weight / width_ * n_;
    const auto term = [d = curvature_ + at, z = &change_[at], mean = mean_.data()](
                          Index i, double x) { return x * d[i] * (z[i] - mean[i]); };
    return j < columns_.n_rows ? columns_.sum(j, term) : constant().sum(0, term);
  }
  void move(Index weight, double step) {
    const Index j = weight % width_, at = weight / width_ * n_;
    const auto add = [d = curvature_ + at, z = &change_[at], mean = mean_.data(),
                      inverse = inverse_total_.data(), step](Index i, double x) {
      z[i] += step * x, mean[i] += step * x * (d[i] * inverse[i]);
    };
    j < columns_.n_rows ? columns_.each(j, add) : constant().each(0, add);
  }

 private:
  DenseRows<double> constant() const { return {constant_.data(), 1, n_}; }

  const Columns& columns_;
  const double* curvature_;
  Index n_, width_;
  std::vector<double> change_, mean_, inverse_total_, constant_;
};

template <typename Hessian>
struct LassoRule : PlainRule {
  Hessian hessian;
  const double *gradient, *diagonal, *penalty;
  double l2;
  double* v;

  void prefetch(Index, Index) const {}
  bool steady() const { return false; }
  double error(const Violations& seen) const { return seen.total; }

  bool visit(Index j, double slack, Violations& seen) {
    const double ridge = penalty[j] > 0 ? l2 : 0;
    const double slope = gradient[j] + hessian.times_step(j) + ridge * v[j];
    if (v[j] == 0 && std::abs(slope) <= penalty[j]) return penalty[j] - std::abs(slope) <= slack;
    seen.add(slope + std::copysign(penalty[j], v[j] != 0 ? v[j] : -slope));
    const double curvature = diagonal[j] + ridge, free = v[j] - slope / curvature;
    const double size = std::abs(free) - penalty[j] / curvature;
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
