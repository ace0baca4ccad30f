// Exact steps among the dual variables that lie strictly within their bounds. Coordinate descent
// soon finds most bounds, but crawls along this face, which is small when the rows are short.
#pragma once

#include "cpu/linear/solve.h"

namespace gpusvm::linear {

struct FreeVariable {
  Index row;
  double *value, low, high, gradient;
};

// Rough costs, in quarters of a nanosecond.
template <typename X>
double row_cost(const X& x) {
  return 20 + (X::kDense ? 0.7 : 3.0) * x.entries() / x.n_rows;
}
inline double pivot_cost(double order) { return 4000 + order * order * (order / 25 + 6); }

// Lowers gradient'd + |X'd|^2 / 2 over the box, and adds d to the values and X'd to w. Each Newton
// step ends at the first bound, whose variable then leaves. Returns the cost, at most about
// `budget`.
template <typename X>
double solve_face(Job& job, const X& x, std::vector<FreeVariable>& face, double* w, double budget) {
  const Index size = face.size();
  std::vector<double> K(size * size), dense(x.width()), start(size), ridge, step;
  for (Index a = 0; a < size; ++a) {
    x.add(face[a].row, 1, dense.data());
    for (Index b = 0; b <= a; ++b)
      K[a * size + b] = K[b * size + a] = x.dot(face[b].row, dense.data());
    x.add(face[a].row, -1, dense.data());
    start[a] = *face[a].value;
  }
  std::vector<Index> left(size);
  std::iota(left.begin(), left.end(), 0);
  double spent = size * size * row_cost(x) / 2;
  for (; !left.empty() && spent < budget && !job.stopped(); spent += pivot_cost(left.size())) {
    ridge.clear(), step.clear();
    for (const Index a : left) {
      // Where the rows are dependent, so small a ridge sends the step on to a bound.
      ridge.push_back(1e-10 * K[a * size + a] + 1e-200), step.push_back(-face[a].gradient);
    }
    const auto entry = [&](Index i, Index j) { return K[left[i] * size + left[j]]; };
    Cholesky(job, left.size(), entry, ridge.data()).solve(step.data());
    double length = 1;
    Index blocking = -1;
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (!std::isfinite(step[i])) length = 0;
      const FreeVariable& v = face[left[i]];
      const double room = (step[i] > 0 ? v.high : v.low) - *v.value;
      if (std::abs(room) < length * std::abs(step[i])) length = room / step[i], blocking = i;
    }
    for (std::size_t i = 0; i < left.size() && length > 0; ++i) {
      FreeVariable& v = face[left[i]];
      *v.value = std::clamp(*v.value + length * step[i], v.low, v.high);
      if (Index(i) == blocking) *v.value = step[i] > 0 ? v.high : v.low;
      v.gradient -= length * (v.gradient + ridge[i] * step[i]);
    }
    if (blocking < 0) break;
    left.erase(left.begin() + blocking);
  }
  for (Index a = 0; a < size; ++a) x.add(face[a].row, *face[a].value - start[a], w);
  return spent;
}

}  // namespace gpusvm::linear
