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
  const Index n = x.n_rows, tile = std::min<Index>(tile_rows(x), 256);
  const auto block = [&](Index, Index, Index begin, Index end, double* sums) {
    const Index count = end - begin, stride = count + 8;
    const Buffer<double> Z(classes * stride);
    std::vector<double> mean(count), total(count, 1e-300);
    forward_block(x, classes, begin, end, V, D, Z.data(), stride);
    for (Index k = 0; k < classes; ++k) {
      const double *d = D + k * n + begin, *z = &Z[k * stride];
#pragma omp simd
      for (Index i = 0; i < count; ++i) mean[i] += d[i] * z[i], total[i] += d[i];
    }
    for (Index i = 0; i < count; ++i) mean[i] /= total[i];
    for (Index k = 0; k < classes; ++k) {
      const double* d = D + k * n + begin;
      double* z = &Z[k * stride];
#pragma omp simd
      for (Index i = 0; i < count; ++i) z[i] = d[i] * (z[i] - mean[i]);
    }
    backward_block(x, classes, begin, end, Z.data(), stride, nullptr, sums);
  };
  sum_rows(job, n, classes, x.width(), x.entries() + n, tile, out, block);
}

// Sparse rows get copies of V and out with the classes side by side, so that one vector operation
// serves an entry for several of them.
template <typename Real, typename Int>
void coupled_normal(Job& job, const Design<SparseRows<Real, Int>>& x, Index classes,
                    const double* D, const double* V, double* out) {
  const Index n = x.n_rows, width = x.width();
  const Index side = classes <= 4 ? 4 : round_up(classes, 8);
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
      const auto entries = [&](auto body) {
        x.each(i, body);
        if (x.bias != 0) body(x.n_columns, x.bias);
      };
      in_pieces<32, 4>(0, side, [&](Index first, auto size) {
        double own[size] = {};
        entries([&, v = &given[first]](Index j, double value) {
#pragma omp simd
          for (Index c = 0; c < size(); ++c) own[c] += value * v[j * side + c];
        });
        std::copy_n(own, size(), &z[first]);
      });
      for (Index k = 0; k < classes; ++k) mean += D[k * n + i] * z[k];
      for (Index k = 0; k < classes; ++k) z[k] = D[k * n + i] * (z[k] - mean / total);
      in_pieces<32, 4>(0, side, [&](Index first, auto size) {
        double own[size];
        std::copy_n(&z[first], size(), own);
        entries([&, sum = sums + first](Index j, double value) {
#pragma omp simd
          for (Index c = 0; c < size(); ++c) sum[j * side + c] += value * own[c];
        });
      });
    }
  };
  sum_rows(job, n, 1, width * side, (x.entries() + n) * (2 + side / 4), 0, result.data(), block);
  for (Index j = 0; j < width; ++j) {
    for (Index k = 0; k < classes; ++k) out[k * width + j] = result[j * side + k];
  }
}

}  // namespace gpusvm::linear
