// Small Newton systems. LAPACK's idle threads would spin against the products' between steps,
// which costs far more than these factorisations do.
#pragma once

#include <cmath>

#include "cpu/linear_products.h"

namespace gpusvm::linear {

// Overwrites b with the solution of (H + diag(ridge)) x = b, by Cholesky's method.
inline void solve_ridged(const double* H, const double* ridge, Index order, double* b) {
  // Rows of the factor, in groups of four, each zero from its diagonal on.
  const Index stride = (order + 7) / 8 * 8;
  std::vector<double, xsimd::aligned_allocator<double, 64>> factor((order + 3) * stride);
  std::vector<double> inverse(order);  // of the diagonal
  const auto dot = [](const double* u, const double* v, Index size) {
    return DenseRows<double>{u, 1, size}.sum(0, [v](Index j, double x) { return x * v[j]; });
  };
  using Batch = xsimd::batch<double>;
  for (Index first = 0; first < order; first += 4) {
    double* group = &factor[first * stride];
    const Index size = std::min<Index>(4, order - first);
    for (Index j = 0; j < first; j += 4) {
      const double* earlier = &factor[j * stride];
      Batch sums[4][4];
      for (auto& line : sums) std::fill_n(line, 4, Batch(0.0));
      for (Index t = 0; t < j; t += Batch::size) {
        for (Index r = 0; r < 4; ++r) {
          const Batch own = Batch::load_aligned(group + r * stride + t);
          for (Index c = 0; c < 4; ++c) {
            sums[r][c] = xsimd::fma(own, Batch::load_aligned(earlier + c * stride + t), sums[r][c]);
          }
        }
      }
      double totals[4][4];
      for (Index r = 0; r < 4; ++r) {
        for (Index c = 0; c < 4; ++c) totals[r][c] = xsimd::reduce_add(sums[r][c]);
      }
      for (Index c = 0; c < 4; ++c) {
        for (Index r = 0; r < size; ++r) {
          double* own = group + r * stride + j;
          double rest = H[(first + r) * order + j + c] - totals[r][c];
          for (Index t = 0; t < c; ++t) rest -= own[t] * earlier[c * stride + j + t];
          own[c] = rest * inverse[j + c];
        }
      }
    }
    for (Index i = first; i < first + size; ++i) {
      double* own = &factor[i * stride];
      for (Index j = first; j < i; ++j) {
        own[j] = (H[i * order + j] - dot(own, &factor[j * stride], j)) * inverse[j];
      }
      // H is semidefinite, so only rounding can take a pivot below the ridge.
      inverse[i] = 1 / std::sqrt(std::max(H[i * order + i] - dot(own, own, i), 0.0) + ridge[i]);
      b[i] = (b[i] - dot(own, b, i)) * inverse[i];
    }
  }
  for (Index i = order - 1; i >= 0; --i) {
    const double x = b[i] *= inverse[i];
    for (Index j = 0; j < i; ++j) b[j] -= x * factor[i * stride + j];
  }
}

}  // namespace gpusvm::linear
