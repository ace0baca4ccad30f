// Weighted Gram matrices X' diag(d) X of a design matrix, one for each problem.
#pragma once

#include "cpu/linear/products.h"

namespace gpusvm::linear {

// Adds the listed rows' weighted outer products to the lower triangle of `gram`.
template <typename Real>
void add_outer(Job&, const Design<SparseRows<Real>>& x, const Index* rows, Index count,
               const double* d, double* gram) {
  const Index p = x.width();
  for (Index r = 0; r < count; ++r) {
    const Index i = rows[r], size = x.offsets[i + 1] - x.offsets[i];
    const Real* value = x.values + x.offsets[i];
    const std::int32_t* column = x.columns + x.offsets[i];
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
  using Batch = xsimd::batch<double>;
  constexpr Index kLanes = Batch::size, kPanel = 2 * kLanes, kDepth = 96, kLines = 4;
  const Index p = x.width(), panels = (p + kPanel - 1) / kPanel;
  // Both hold [panel][row][kPanel columns], the second times d.
  std::vector<double, xsimd::aligned_allocator<double, 64>> plain(panels * kDepth * kPanel),
      scaled(plain.size());
  for (Index first = 0; first < count && (p < 64 || !job.stopped()); first += kDepth) {
    const Index depth = std::min(kDepth, count - first);
    for (Index t = 0; t < depth; ++t) {
      const Index i = rows[first + t];
      const Real* row = x.row(i);
      for (Index j = 0; j < x.n_columns; j += kPanel) {
        double *a = &plain[j * kDepth + t * kPanel], *b = &scaled[j * kDepth + t * kPanel];
        const Index size = std::min(kPanel, x.n_columns - j);
#pragma omp simd
        for (Index c = 0; c < size; ++c) a[c] = row[j + c], b[c] = d[i] * row[j + c];
      }
      if (x.bias != 0) {
        const Index at = ((panels - 1) * kDepth + t) * kPanel + x.n_columns % kPanel;
        plain[at] = x.bias, scaled[at] = d[i] * x.bias;
      }
    }
    for (Index line = 0; line < p; line += kLines) {
      const double* left = &scaled[line / kPanel * kDepth * kPanel + line % kPanel];
      for (Index j = 0; j <= line; j += kPanel) {
        const double* right = &plain[j * kDepth];
        Batch low[kLines], high[kLines];
        for (Index l = 0; l < kLines; ++l) low[l] = high[l] = Batch(0.0);
        for (Index t = 0; t < depth * kPanel; t += kPanel) {
          const Batch a = Batch::load_aligned(right + t);
          const Batch b = Batch::load_aligned(right + t + kLanes);
          for (Index l = 0; l < kLines; ++l) {
            low[l] = xsimd::fma(Batch(left[t + l]), a, low[l]);
            high[l] = xsimd::fma(Batch(left[t + l]), b, high[l]);
          }
        }
        alignas(64) double sums[kLines][kPanel];
        for (Index l = 0; l < kLines; ++l) {
          low[l].store_aligned(sums[l]), high[l].store_aligned(sums[l] + kLanes);
        }
        for (Index l = 0; l < std::min(kLines, p - line); ++l) {
          double* to = gram + (line + l) * p + j;
          for (Index c = 0; c < std::min(kPanel, p - j); ++c) to[c] += sums[l][c];
        }
      }
    }
  }
}

// out[k] = X' diag(D[k]) X, for multipliers of either sign.
template <typename X>
void gram(Job& job, const X& x, Index problems, const double* D, double* out) {
  const Index p = x.width(), per_row = x.entries() / x.n_rows + 1;
  const Index used = problems * x.n_rows - count_zeros(D, problems * x.n_rows);
  const Index work = used / problems * per_row * (per_row + 1) / 2;
  sum_rows(job, x.n_rows, problems, p * p, work, 0, out,
           [&](Index k, Index, Index begin, Index end, double* sum) {
             if constexpr (X::kDense) {
               const double* d = D + k * x.n_rows;
               // Both triangles, so only for rows half as long as in other products.
               if (2 * p <= ShortRows::kMaxWidth && ShortRows::suit(x, p, d + begin, end - begin)) {
                 return ShortRows::each(x, p, begin, end,
                                        [&](ShortRows& strip, Index first, Index size) {
                                          for (Index j = 0; j < p; ++j)
                                            strip.set(j, d + first, strip.column(j), size);
                                          strip.backward(sum);
                                        });
               }
             }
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
