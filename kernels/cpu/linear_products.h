// Products of a design matrix X with a batch of vectors, one for each problem.
//
// Layout: batches are row-major, (problems, width) or (problems, rows).
// Order:  rows are summed in chunks that depend on shapes alone, never on the thread count.
// Rows whose multiplier is zero are not read, which is most of them late in a hinge-loss fit.
#pragma once

#include <xsimd/xsimd.hpp>

#include "cpu/linear_rows.h"

namespace gpusvm::linear {

constexpr Index kTaskWork = 1 << 16;      // multiplications that are worth a thread
constexpr Index kPartialLimit = 1 << 21;  // doubles, over all partial sums
constexpr Index kTileEntries = 1 << 12;   // a dense tile stays in cache for every problem
constexpr Index kRowsPerCheck = 1 << 12;  // between looks for Ctrl-C

inline Index chunk_count(Index work, Index limit) {
  Index chunks = 1;
  while (2 * chunks <= std::min<Index>({work / kTaskWork, limit, 64})) chunks *= 2;
  return chunks;
}

// Calls body(problem, first row, end row, chunk) over all problems and rows. With `tile` rows
// at a time if that is not zero, one thread takes every problem through the same tile.
template <typename Body>
void each_block(Job& job, Index n_rows, Index problems, Index chunks, Index tile, bool threaded,
                Body&& body) {
  const Index groups = tile ? 1 : problems, together = problems / groups;
  const Index step = tile && problems > 1 ? tile : kRowsPerCheck;
  job.parallel_for(chunks * groups, threaded ? max_threads() : 1, [&](Index task, int) {
    const Index chunk = task % chunks, first = task / chunks, end = n_rows * (chunk + 1) / chunks;
    for (Index row = n_rows * chunk / chunks; row < end && !job.stopped(); row += step) {
      for (Index k = first; k < first + together; ++k) {
        body(k, row, std::min(row + step, end), chunk);
      }
    }
  });
}

template <typename X>
Index tile_rows(const X& x) {
  return X::kDense ? std::max<Index>(4, kTileEntries / x.width() / 4 * 4) : 0;
}

// out[k] = the sum of what body(k, first row, end row, partial) adds to `size` doubles.
template <typename Body>
void sum_rows(Job& job, Index n_rows, Index problems, Index size, Index work, Index tile,
              double* out, Body&& body) {
  const Index total = problems * size, stride = total + 16;  // no cache line is shared
  const Index affordable = std::max<Index>(kPartialLimit / total, problems > 1 && !tile ? 1 : 2);
  const Index chunks = chunk_count(work, std::min(affordable, work / (16 * size)));
  std::vector<double> partial(chunks > 1 ? chunks * stride : 0);
  double* sums = chunks > 1 ? partial.data() : out;
  std::fill_n(out, total, 0.0);
  each_block(job, n_rows, problems, chunks, tile, work * problems > 2 * kTaskWork,
             [&](Index k, Index begin, Index end, Index chunk) {
               body(k, begin, end, sums + chunk * stride + k * size);
             });
  for (Index chunk = 0; chunks > 1 && chunk < chunks; ++chunk) {
    for (Index j = 0; j < total; ++j) out[j] += partial[chunk * stride + j];
  }
}

// Four dense rows at once read each weight once and hide the latency of the sums.
template <typename X>
void dot_four(const X& x, const Index* rows, const double* w, double* out) {
  const Index d = x.n_columns;
  const auto *a = x.values + rows[0] * d, *b = x.values + rows[1] * d;
  const auto *c = x.values + rows[2] * d, *e = x.values + rows[3] * d;
  double s0 = 0, s1 = 0, s2 = 0, s3 = 0;
  if (d < 24) {
    for (Index j = 0; j < d; ++j) {
      s0 += a[j] * w[j], s1 += b[j] * w[j], s2 += c[j] * w[j], s3 += e[j] * w[j];
    }
  } else {
#pragma omp simd reduction(+ : s0, s1, s2, s3)
    for (Index j = 0; j < d; ++j) {
      s0 += a[j] * w[j], s1 += b[j] * w[j], s2 += c[j] * w[j], s3 += e[j] * w[j];
    }
  }
  const double constant = x.bias != 0 ? x.bias * w[d] : 0;
  out[0] = s0 + constant, out[1] = s1 + constant, out[2] = s2 + constant, out[3] = s3 + constant;
}

template <typename X>
void add_four(const X& x, const Index* rows, const double* scale, double* w) {
  const Index d = x.n_columns;
  const auto *a = x.values + rows[0] * d, *b = x.values + rows[1] * d;
  const auto *c = x.values + rows[2] * d, *e = x.values + rows[3] * d;
  const double s0 = scale[0], s1 = scale[1], s2 = scale[2], s3 = scale[3];
#pragma omp simd
  for (Index j = 0; j < d; ++j) w[j] += (s0 * a[j] + s1 * b[j]) + (s2 * c[j] + s3 * e[j]);
  if (x.bias != 0) w[d] += x.bias * (s0 + s1 + s2 + s3);
}

// Lists the rows in [begin, end) whose multiplier is not zero, without a branch.
inline Index list_rows(const double* multiplier, Index begin, Index end, Index* rows) {
  Index count = 0;
  for (Index i = begin; i < end; ++i) {
    rows[count] = i;
    count += multiplier[i] != 0;
  }
  return count;
}

// out = W X', or zero where `wanted` is given and zero.
template <typename X>
void forward(Job& job, const X& x, Index problems, const double* W, const double* wanted,
             double* out) {
  const Index work = x.entries() + x.n_rows;
  each_block(job, x.n_rows, problems, chunk_count(work, 64), tile_rows(x),
             work * problems > 2 * kTaskWork, [&](Index k, Index i, Index end, Index) {
               const double* w = W + k * x.width();
               double* z = out + k * x.n_rows;
               if (wanted) {
                 for (const double* d = wanted + k * x.n_rows; i < end; ++i) {
                   z[i] = d[i] != 0 ? x.dot(i, w) : 0;
                 }
               } else if constexpr (X::kDense) {
                 for (; i + 4 <= end; i += 4) {
                   const Index rows[] = {i, i + 1, i + 2, i + 3};
                   dot_four(x, rows, w, z + i);
                 }
               }
               for (; i < end; ++i) z[i] = x.dot(i, w);
             });
}

// out = U X or, given V, the Hessian product (U * (V X')) X in one pass over the rows.
template <typename X>
void backward(Job& job, const X& x, Index problems, const double* U, const double* V, double* out) {
  sum_rows(job, x.n_rows, problems, x.width(), x.entries() + x.n_rows, tile_rows(x), out,
           [&](Index k, Index begin, Index end, double* sum) {
             const double *u = U + k * x.n_rows, *v = V ? V + k * x.width() : nullptr;
             Index rows[kRowsPerCheck], r = 0;
             const Index count = list_rows(u, begin, end, rows);
             if constexpr (X::kDense) {
               for (; r + 4 <= count; r += 4) {
                 double scale[] = {1, 1, 1, 1};
                 if (v) dot_four(x, rows + r, v, scale);
                 for (int q = 0; q < 4; ++q) scale[q] *= u[rows[r + q]];
                 add_four(x, rows + r, scale, sum);
               }
             }
             for (; r < count; ++r) {
               const Index i = rows[r];
               if (r + 4 < count && count < end - begin) x.prefetch(rows[r + 4]);
               x.add(i, v ? u[i] * x.dot(i, v) : u[i], sum);
             }
           });
}

// Calls body(first, size) for pieces of [0, count) whose size is known at compile time.
template <Index kSize = 16, typename Body>
void in_pieces(Index first, Index count, Body&& body) {
  for (; first + kSize <= count; first += kSize)
    body(first, std::integral_constant<Index, kSize>{});
  if constexpr (kSize > 1) in_pieces<kSize / 2>(first, count, body);
}

// out = X B, or X' B, for sparse rows. Here B and out have their `count` vectors side by side.
template <typename X>
void sparse_times(Job& job, const X& x, bool transposed, Index count, const double* B,
                  double* out) {
  const Index work = (x.entries() + x.n_rows) * (2 + count / 4);
  if (transposed) {
    return sum_rows(job, x.n_rows, 1, x.n_columns * count, work, 0, out,
                    [&](Index, Index begin, Index end, double* sum) {
                      in_pieces(0, count, [&](Index first, auto size) {
                        for (Index i = begin; i < end; ++i) {
                          double own[size];
                          std::copy_n(B + i * count + first, size(), own);
                          x.each(i, [&](Index j, double value) {
#pragma omp simd
                            for (Index c = 0; c < size(); ++c)
                              sum[j * count + first + c] += value * own[c];
                          });
                        }
                      });
                    });
  }
  each_block(job, x.n_rows, 1, chunk_count(work, 64), 0, work > 2 * kTaskWork,
             [&](Index, Index begin, Index end, Index) {
               in_pieces(0, count, [&](Index first, auto size) {
                 for (Index i = begin; i < end; ++i) {
                   double own[size] = {};
                   if constexpr (size() == 1) {
                     own[0] = x.sum(
                         i, [&](Index j, double value) { return value * B[j * count + first]; });
                   } else {
                     x.each(i, [&](Index j, double value) {
#pragma omp simd
                       for (Index c = 0; c < size(); ++c)
                         own[c] += value * B[j * count + first + c];
                     });
                   }
                   std::copy_n(own, size(), out + i * count + first);
                 }
               });
             });
}

// out = D (X * X), the diagonal of X' diag(D) X.
template <typename X>
void squares(Job& job, const X& x, Index problems, const double* D, double* out) {
  sum_rows(job, x.n_rows, problems, x.width(), x.entries() + x.n_rows, tile_rows(x), out,
           [&](Index k, Index begin, Index end, double* sum) {
             const double* d = D + k * x.n_rows;
             Index rows[kRowsPerCheck];
             const Index count = list_rows(d, begin, end, rows);
             for (Index r = 0; r < count; ++r) x.add_squares(rows[r], d[rows[r]], sum);
           });
}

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
      const Real* row = x.values + i * x.n_columns;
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
  const Index used = problems * x.n_rows - std::count(D, D + problems * x.n_rows, 0.0);
  const Index work = used / problems * per_row * (per_row + 1) / 2;
  sum_rows(job, x.n_rows, problems, p * p, work, 0, out,
           [&](Index k, Index begin, Index end, double* sum) {
             Index rows[kRowsPerCheck];
             const Index count = list_rows(D + k * x.n_rows, begin, end, rows);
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
