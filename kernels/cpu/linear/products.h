// Products of a design matrix X with a batch of vectors, one for each problem.
//
// Layout: batches are row-major, (problems, width) or (problems, rows).
// Order:  rows are summed in chunks that depend on shapes alone, never on the thread count.
// Rows whose multiplier is zero are not read, which is most of them late in a hinge-loss fit.
#pragma once

#include <cstring>
#include <numeric>

#include "cpu/core/simd.h"
#include "cpu/linear/short_rows.h"

namespace gpusvm::linear {

constexpr Index kTaskWork = 1 << 16;      // multiplications that are worth a thread
constexpr Index kPartialLimit = 1 << 21;  // doubles, over all partial sums
constexpr Index kTileEntries = 1 << 15;   // a dense tile stays in cache for every problem
constexpr Index kRowsPerCheck = 1 << 12;  // between looks for Ctrl-C

inline Index chunk_count(Index work, Index limit) {
  Index chunks = 1;
  while (2 * chunks <= std::min<Index>({work / kTaskWork, limit, 64})) chunks *= 2;
  return chunks;
}

// Calls body(first problem, count, first row, end row, chunk) over all problems and rows. With
// `tile` rows at a time if that is not zero, one thread takes every problem through the same tile.
GPUSVM_OUTLINE void each_block(Job& job, Index n_rows, Index problems, Index chunks, Index tile,
                               bool threaded,
                               Callback<void(Index, Index, Index, Index, Index)> body) {
  const Index groups = tile ? 1 : problems, together = problems / groups;
  const Index step = tile && problems > 1 ? tile : kRowsPerCheck;
  job.parallel_for(chunks * groups, threaded ? max_threads() : 1, [&](Index task, int) {
    const Index chunk = task % chunks, first = task / chunks, end = n_rows * (chunk + 1) / chunks;
    for (Index row = n_rows * chunk / chunks; row < end && !job.stopped(); row += step) {
      body(first, together, row, std::min(row + step, end), chunk);
    }
  });
}

template <typename X>
Index tile_rows(const X& x) {
  return X::kDense ? std::clamp<Index>(kTileEntries / x.width() / 4 * 4, 4, 1024) : 0;
}

// out[k] = the sum of what body(first problem, count, first row, end row, partial) adds to
// `size` doubles for each of its problems.
GPUSVM_OUTLINE void sum_rows(Job& job, Index n_rows, Index problems, Index size, Index work,
                             Index tile, double* out,
                             Callback<void(Index, Index, Index, Index, double*)> body) {
  const Index total = problems * size, stride = total + 16;  // no cache line is shared
  const Index affordable = std::max<Index>(kPartialLimit / total, problems > 1 && !tile ? 1 : 2);
  const Index chunks = chunk_count(work, std::min(affordable, work / (16 * size)));
  const auto partial = Buffer<double>::zeros((chunks - 1) * stride);  // the first goes to `out`
  std::fill_n(out, total, 0.0);
  each_block(job, n_rows, problems, chunks, tile, work * problems > 2 * kTaskWork,
             [&](Index k, Index count, Index begin, Index end, Index chunk) {
               body(k, count, begin, end,
                    (chunk ? &partial[(chunk - 1) * stride] : out) + k * size);
             });
  for (Index chunk = 0; chunk < chunks - 1; ++chunk) {
    for (Index j = 0; j < total; ++j) out[j] += partial[chunk * stride + j];
  }
}

// Four dense rows, against the vectors of a few problems, which are `width` apart. Each entry
// that is read serves several products.
template <typename X>
class FourRows {
 public:
  FourRows(const X& x, const Index* rows) : x_(x), d_(x.n_columns), width_(x.width()) {
    for (int r = 0; r < 4; ++r) row_[r] = x.row(rows[r]);
  }

  template <Index P>
  GPUSVM_INLINE void dots(const double* W, double (&out)[P][4]) const {
    const Index whole = d_ < 16 ? 0 : d_ / kStep * kStep;
    for (Index p = 0; p < P; ++p)
      std::fill_n(out[p], 4, x_.bias != 0 ? x_.bias * W[p * width_ + d_] : 0);
    if (whole > 0) {
      Vec<double> sums[P][4];
      for (Index p = 0; p < P; ++p) std::fill_n(sums[p], 4, Vec<double>(0.0));
      for (Index j = 0; j < whole; j += kStep) {
        const Vec<double> entries[] = {at(0, j), at(1, j), at(2, j), at(3, j)};
#pragma GCC unroll 4
        for (Index p = 0; p < P; ++p) {
          const Vec<double> w = load(W + p * width_ + j);
          for (int r = 0; r < 4; ++r) sums[p][r] = xsimd::fma(entries[r], w, sums[p][r]);
        }
      }
#pragma GCC unroll 4
      for (Index p = 0; p < P; ++p) {
        for (int r = 0; r < 4; ++r) out[p][r] += xsimd::reduce_add(sums[p][r]);
      }
    }
    for (Index j = whole; j < d_; ++j) {
      for (Index p = 0; p < P; ++p) {
        for (int r = 0; r < 4; ++r) out[p][r] += row_[r][j] * W[p * width_ + j];
      }
    }
  }

  template <Index P>
  GPUSVM_INLINE void add(const double (&scales)[P][4], double* __restrict W) const {
    Index j = 0;
    for (; j + kStep <= d_; j += kStep) {
      const Vec<double> entries[] = {at(0, j), at(1, j), at(2, j), at(3, j)};
#pragma GCC unroll 4
      for (Index p = 0; p < P; ++p) {
        Vec<double> w = load(W + p * width_ + j);
        for (int r = 0; r < 4; ++r) w = xsimd::fma(entries[r], Vec<double>(scales[p][r]), w);
        w.store_unaligned(W + p * width_ + j);
      }
    }
    for (Index p = 0; p < P; ++p) {
      const double* s = scales[p];
      for (Index c = j; c < d_; ++c) {
        W[p * width_ + c] +=
            (s[0] * row_[0][c] + s[1] * row_[1][c]) + (s[2] * row_[2][c] + s[3] * row_[3][c]);
      }
      if (x_.bias != 0) W[p * width_ + d_] += x_.bias * (s[0] + s[1] + s[2] + s[3]);
    }
  }

 private:
  static constexpr Index kStep = kLanes<double>;

  GPUSVM_INLINE Vec<double> at(int r, Index j) const {
    typedef std::decay_t<decltype(*X::values)> Given
        __attribute__((vector_size(kStep * sizeof(*X::values))));
    typedef double Wide __attribute__((vector_size(kStep * sizeof(double))));
    Given given;
    std::memcpy(&given, row_[r] + j, sizeof given);
    return Vec<double>::register_type(__builtin_convertvector(given, Wide));
  }

  const X& x_;
  Index d_, width_;
  decltype(X::values) row_[4];
};

// Lists the rows in [begin, end) whose multiplier is not zero, without a branch. The multipliers
// start at row `begin`.
GPUSVM_OUTLINE Index list_rows(const double* multiplier, Index begin, Index end, Index* rows) {
  Index count = 0;
  for (Index i = begin; i < end; ++i) {
    rows[count] = i;
    count += multiplier[i - begin] != 0;
  }
  return count;
}

// Calls body(first problem, how many, rows, their count). A few problems share all dense rows if
// most multipliers are not zero, or there are none. Otherwise each gets the rows that it needs.
// The multipliers start at row `begin`, and those of the problems are `stride` apart.
template <typename X, typename Body>
void each_group(const X&, const double* multipliers, Index stride, Index problems, Index begin,
                Index end, Body&& body) {
  Index rows[kRowsPerCheck], zeros = 0;
  if constexpr (X::kDense) {
    for (Index k = 0; multipliers && problems > 1 && k < problems; ++k) {
      zeros += count_zeros(multipliers + k * stride, end - begin);
    }
    if (!multipliers || (problems > 1 && 2 * zeros < problems * (end - begin))) {
      std::iota(rows, rows + end - begin, begin);
      return in_pieces<kMostProblems>(
          0, problems, [&](Index k, auto size) { body(k, size, rows, end - begin); });
    }
  }
  for (Index k = 0; k < problems; ++k) {
    const Index count = list_rows(multipliers + k * stride, begin, end, rows);
    body(k, std::integral_constant<Index, 1>{}, rows, count);
  }
}

// Rows [begin, end) of out = W X', for `count` problems whose results are `stride` apart. `out`
// starts at row `begin`. Where `wanted` is given and zero, the result may be zero instead.
template <typename X>
GPUSVM_OUTLINE void forward_block(const X& x, Index count, Index begin, Index end, const double* W,
                                  const double* wanted, double* out, Index stride) {
  if (!X::kDense && !wanted) {
    for (Index i = begin; i < end; ++i) out[i - begin] = x.dot(i, W);
    return;
  }
  if constexpr (X::kDense) {
    if (ShortRows::suit(x, count, wanted ? wanted + begin : nullptr, end - begin)) {
      return ShortRows::each(x, count, begin, end, [&](ShortRows& strip, Index first, Index size) {
        strip.forward(W);
        for (Index k = 0; k < count; ++k)
          std::copy_n(strip.values(k), size, out + k * stride + first - begin);
      });
    }
  }
  for (Index k = 0; wanted && k < count; ++k) std::fill_n(out + k * stride, end - begin, 0.0);
  const auto group = [&](Index k, auto size, const Index* rows, Index listed) {
    const double* w = W + k * x.width();
    const auto z = [=](Index p, Index r) -> double& {
      return out[(k + p) * stride + rows[r] - begin];
    };
    Index r = 0;
    if constexpr (X::kDense) {
      for (double dots[size][4]; r + 4 <= listed; r += 4) {
        FourRows(x, rows + r).dots(w, dots);
        for (Index p = 0; p < size(); ++p) {
          for (int q = 0; q < 4; ++q) z(p, r + q) = dots[p][q];
        }
      }
    }
    for (; r < listed; ++r) {
      for (Index p = 0; p < size(); ++p) z(p, r) = x.dot(rows[r], w + p * x.width());
    }
  };
  each_group(x, wanted ? wanted + begin : nullptr, x.n_rows, count, begin, end, group);
}

// out = W X'.
template <typename X>
void forward(Job& job, const X& x, Index problems, const double* W, const double* wanted,
             double* out) {
  const Index work = x.entries() + x.n_rows, n = x.n_rows;
  each_block(job, n, problems, chunk_count(work, 64), tile_rows(x), work * problems > 2 * kTaskWork,
             [&](Index k, Index count, Index begin, Index end, Index) {
               forward_block(x, count, begin, end, W + k * x.width(),
                             wanted ? wanted + k * n : nullptr, out + k * n + begin, n);
             });
}

// Adds the share of rows [begin, end) in U X or, given V, in (U * (V X')) X to `sums`. U starts at
// row `begin`, and its `count` problems are `stride` apart.
template <typename X>
GPUSVM_OUTLINE void backward_block(const X& x, Index count, Index begin, Index end, const double* U,
                                   Index stride, const double* V, double* sums) {
  const Index width = x.width();
  if constexpr (X::kDense) {
    if (ShortRows::suit(x, count, U, end - begin)) {
      return ShortRows::each(x, count, begin, end, [&](ShortRows& strip, Index first, Index size) {
        if (V) strip.forward(V);
        for (Index k = 0; k < count; ++k)
          strip.set(k, U + k * stride + first - begin, V ? strip.values(k) : nullptr, size);
        strip.backward(sums);
      });
    }
  }
  const auto group = [&](Index k, auto size, const Index* rows, Index listed) {
    const auto u = [=](Index p, Index r) { return U[(k + p) * stride + rows[r] - begin]; };
    const double* v = V ? V + k * width : nullptr;
    double* sum = sums + k * width;
    Index r = 0;
    if constexpr (X::kDense) {
      for (double scales[size][4]; r + 4 <= listed; r += 4) {
        const FourRows four(x, rows + r);
        if (v) four.dots(v, scales);
        for (Index p = 0; p < size(); ++p) {
          for (int q = 0; q < 4; ++q) scales[p][q] = u(p, r + q) * (v ? scales[p][q] : 1);
        }
        four.add(scales, sum);
      }
    }
    for (; r < listed; ++r) {
      const Index i = rows[r];
      if (r + 4 < listed && listed < end - begin) x.prefetch(rows[r + 4]);
      for (Index p = 0; p < size(); ++p) {
        x.add(i, u(p, r) * (v ? x.dot(i, v + p * width) : 1), sum + p * width);
      }
    }
  };
  each_group(x, U, stride, count, begin, end, group);
}

// out = U X or, given V, the Hessian product (U * (V X')) X in one pass over the rows.
template <typename X>
void backward(Job& job, const X& x, Index problems, const double* U, const double* V, double* out) {
  const Index n = x.n_rows, width = x.width();
  sum_rows(job, n, problems, width, x.entries() + n, tile_rows(x), out,
           [&](Index k, Index count, Index begin, Index end, double* sums) {
             backward_block(x, count, begin, end, U + k * n + begin, n, V ? V + k * width : nullptr,
                            sums);
           });
}

// out = x B for one sparse row x. B has its `count` vectors side by side, so that one vector
// operation serves an entry for several of them.
template <typename X>
GPUSVM_INLINE void row_times(const X& x, Index i, Index count, const double* B, double* out) {
  in_pieces<32>(0, count, [&](Index first, auto size) {
    typedef double Piece __attribute__((vector_size(size() * sizeof(double))));
    Piece even{}, odd{};  // two chains of additions
    const auto add = [from = B + first, count](Piece& sum, Index j, double value) {
      Piece entries;
      std::memcpy(&entries, from + j * count, sizeof entries);
      sum += value * entries;
    };
    Index e = x.offsets[i];
    for (const Index end = x.offsets[i + 1]; e + 1 < end; e += 2) {
      add(even, x.columns[e], x.values[e]), add(odd, x.columns[e + 1], x.values[e + 1]);
    }
    if (e < x.offsets[i + 1]) add(even, x.columns[e], x.values[e]);
    if (x.bias != 0) add(odd, x.n_columns, x.bias);
    even += odd;
    std::memcpy(out + first, &even, sizeof even);
  });
}

// out += x' b, laid out as B above.
template <typename X>
GPUSVM_INLINE void add_row_times(const X& x, Index i, Index count, const double* b, double* out) {
  in_pieces<32>(0, count, [&](Index first, auto size) {
    double own[size];
    std::copy_n(b + first, size(), own);
    const auto add = [&, to = out + first](Index j, double value) {
#pragma omp simd
      for (Index c = 0; c < size(); ++c) to[j * count + c] += value * own[c];
    };
    x.each(i, add);
    if (x.bias != 0) add(x.n_columns, x.bias);
  });
}

// out = X B, or X' B, for sparse rows. Here B and out have their `count` vectors side by side.
template <typename X>
void sparse_times(Job& job, const X& x, bool transposed, Index count, const double* B,
                  double* out) {
  const Index work = (x.entries() + x.n_rows) * (2 + count / 4);
  if (transposed) {
    return sum_rows(job, x.n_rows, 1, x.width() * count, work, 0, out,
                    [&](Index, Index, Index begin, Index end, double* sum) {
                      for (Index i = begin; i < end; ++i)
                        add_row_times(x, i, count, B + i * count, sum);
                    });
  }
  each_block(job, x.n_rows, 1, chunk_count(work, 64), 0, work > 2 * kTaskWork,
             [&](Index, Index, Index begin, Index end, Index) {
               for (Index i = begin; i < end; ++i) row_times(x, i, count, B, out + i * count);
             });
}

// out = D (X * X), the diagonal of X' diag(D) X.
template <typename X>
void squares(Job& job, const X& x, Index problems, const double* D, double* out) {
  sum_rows(job, x.n_rows, problems, x.width(), x.entries() + x.n_rows, tile_rows(x), out,
           [&](Index first, Index count, Index begin, Index end, double* sums) {
             const double* own = D + first * x.n_rows + begin;
             // Dense problems share a tile of squares, unless they skip most of its rows.
             if (X::kDense && count >= 4 && 2 * count_zeros(own, end - begin) < end - begin) {
               const Index d = x.n_columns, size = end - begin;
               const Buffer<double> tile(size * d);
               for (Index i = 0; i < size; ++i)
                 x.each(begin + i, [to = &tile[i * d]](Index j, double v) { to[j] = v * v; });
               const Design<DenseRows<double>> squared{{tile.data(), size, d}, x.bias * x.bias};
               return backward_block(squared, count, 0, size, own, x.n_rows, nullptr, sums);
             }
             for (Index k = 0, rows[kRowsPerCheck]; k < count; ++k) {
               const double* d = D + (first + k) * x.n_rows;
               const Index listed = list_rows(d + begin, begin, end, rows);
               for (Index r = 0; r < listed; ++r)
                 x.add_squares(rows[r], d[rows[r]], sums + k * x.width());
             }
           });
}

}  // namespace gpusvm::linear
