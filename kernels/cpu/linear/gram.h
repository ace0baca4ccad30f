// Weighted Gram matrices X' diag(d) X of a design matrix, one for each problem.
#pragma once

#include "cpu/linear/products.h"

namespace gpusvm::linear {

// Adds the listed rows' weighted outer products to the lower triangle of `gram`.
template <typename Real, typename Int>
void add_outer(Job&, const Design<SparseRows<Real, Int>>& x, const Index* rows, Index count,
               const double* d, double* gram) {
  const Index p = x.width();
  for (Index r = 0; r < count; ++r) {
    const Index i = rows[r], size = x.offsets[i + 1] - x.offsets[i];
    const Real* value = x.values + x.offsets[i];
    const Int* column = x.columns + x.offsets[i];
    Index a = 0;
    for (; a + 1 < size; a += 2) {  // two lines of the triangle share their loads
      double *first = gram + column[a] * p, *second = gram + column[a + 1] * p;
      const double s0 = d[i] * value[a], s1 = d[i] * value[a + 1];
      for (Index b = 0; b <= a; ++b) {
        const Index j = column[b];
        const double v = value[b];
        first[j] += s0 * v, second[j] += s1 * v;
      }
      second[column[a + 1]] += s1 * value[a + 1];
    }
    if (a < size) {
      double* line = gram + column[a] * p;
      x.each(i, [line, s = d[i] * value[a]](Index j, double v) { line[j] += s * v; });
    }
    if (x.bias != 0) x.add(i, d[i] * x.bias, gram + x.n_columns * p);
  }
}

template <typename Real>
void add_outer(Job& job, const Design<DenseRows<Real>>& x, const Index* rows, Index count,
               const double* d, double* gram) {
  constexpr Index kDepth = 96;
  RowTile plain(kDepth, x.width()), scaled(kDepth, x.width());
  for (Index first = 0; first < count && (x.width() < 64 || !job.stopped()); first += kDepth) {
    const Index* own = rows + first;
    plain.fill(x, std::min(kDepth, count - first), [=](Index t) { return own[t]; });
    scaled.map(plain, [=](Index t, Vec<double> entries) { return entries * d[own[t]]; });
    plain.add_lower(scaled, gram);
  }
}

// out[k] = X' diag(D[k]) X, for multipliers of either sign.
template <typename X>
void gram(Job& job, const X& x, Index problems, const double* D, double* out) {
  const Index p = x.width(), per_row = x.entries() / x.n_rows + 1;
  const Index used = problems * x.n_rows - std::count(D, D + problems * x.n_rows, 0.0);
  const Index work = used / problems * per_row * (per_row + 1) / 2;
  sum_rows(job, x.n_rows, problems, p * p, work, 0, out,
           [&](Index k, Index, Index begin, Index end, double* sum) {
             Index rows[kRowsPerCheck];
             const Index count = list_rows(D + k * x.n_rows + begin, begin, end, rows);
             if (count > 0) add_outer(job, x, rows, count, D + k * x.n_rows, sum);
           });
  constexpr Index kSide = 16;  // a block and its mirror image stay in cache
  const Index bands = (p + kSide - 1) / kSide;
  job.parallel_for(problems * bands, p > 128 ? max_threads() : 1, [&](Index task, int) {
    double* g = out + task / bands * p * p;
    const Index top = task % bands * kSide;
    for (Index a = top + 1; a < p; ++a) {
      for (Index b = top; b < std::min(a, top + kSide); ++b) g[b * p + a] = g[a * p + b];
    }
  });
}

}  // namespace gpusvm::linear
