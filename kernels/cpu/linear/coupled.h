// The Hessian product of a loss that couples a row's classes, in one pass over the rows:
// out = (D * (Z - mean)) X for Z = V X', where each row's mean over the classes is weighted by D.
//
// Layout: V and out are (classes, width), and D is (classes, rows).
#pragma once

#include "cpu/linear/products.h"

namespace gpusvm::linear {

// A tile of dense rows stays in cache between the two products.
template <typename Real>
void coupled_normal(Job& job, const Design<DenseRows<Real>>& x, Index classes, const double* D,
                    const double* V, double* out) {
  const Index n = x.n_rows;
  // Z = D * (Z - mean), for `count` rows from `begin`, whose classes are `stride` apart.
  const auto weigh = [&](double* Z, Index stride, Index begin, Index count) {
    std::vector<double> mean(count), total(count, 1e-300);
    for (Index k = 0; k < classes; ++k) {
      const double *d = D + k * n + begin, *z = Z + k * stride;
#pragma omp simd
      for (Index i = 0; i < count; ++i) mean[i] += d[i] * z[i], total[i] += d[i];
    }
    for (Index i = 0; i < count; ++i) mean[i] /= total[i];
    for (Index k = 0; k < classes; ++k) {
      const double* d = D + k * n + begin;
      double* z = Z + k * stride;
#pragma omp simd
      for (Index i = 0; i < count; ++i) z[i] = d[i] * (z[i] - mean[i]);
    }
  };
  const auto block = [&](Index, Index, Index begin, Index end, double* sums) {
    const Index count = end - begin, stride = count + 8;
    if (ShortRows::suit(x, classes, D + begin, count)) {
      return ShortRows::each(x, classes, begin, end,
                             [&](ShortRows& strip, Index first, Index size) {
                               strip.forward(V);
                               weigh(strip.values(0), ShortRows::kStride, first, size);
                               strip.backward(sums);
                             });
    }
    std::vector<double> Z(classes * stride);
    forward_block(x, classes, begin, end, V, D, Z.data(), stride);
    weigh(Z.data(), stride, begin, count);
    backward_block(x, classes, begin, end, Z.data(), stride, nullptr, sums);
  };
  sum_rows(job, n, classes, x.width(), x.entries() + n, tile_rows(x), out, block);
}

// Sparse rows get copies of V and out with the classes side by side.
template <typename Real>
void coupled_normal(Job& job, const Design<SparseRows<Real>>& x, Index classes, const double* D,
                    const double* V, double* out) {
  const Index n = x.n_rows, width = x.width(), side = round_up(classes, 4);
  const Buffer<double> given(width * side), result(width * side);
  for (Index j = 0; j < width; ++j) {
    for (Index k = 0; k < side; ++k) given[j * side + k] = k < classes ? V[k * width + j] : 0;
  }
  const auto block = [&](Index, Index, Index begin, Index end, double* sums) {
    std::vector<double> z(side);
    for (Index i = begin; i < end; ++i) {
      double mean = 0, total = 0;
      for (Index k = 0; k < classes; ++k) total += D[k * n + i];
      if (total == 0) continue;
      row_times(x, i, side, given.data(), z.data());
      for (Index k = 0; k < classes; ++k) mean += D[k * n + i] * z[k];
      for (Index k = 0; k < classes; ++k) z[k] = D[k * n + i] * (z[k] - mean / total);
      add_row_times(x, i, side, z.data(), sums);
    }
  };
  sum_rows(job, n, 1, width * side, (x.entries() + n) * (2 + side / 4), 0, result.data(), block);
  for (Index j = 0; j < width; ++j) {
    for (Index k = 0; k < classes; ++k) out[k * width + j] = result[j * side + k];
  }
}

}  // namespace gpusvm::linear
