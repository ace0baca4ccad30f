// Products of short dense rows with many vectors. Such a row fills few vector registers, so a strip
// of rows is copied by columns, and each lane takes one row.
#pragma once

#include "cpu/core/simd.h"
#include "cpu/linear/rows.h"

namespace gpusvm::linear {

// Calls body(first, size) for pieces of [0, count) whose size is known at compile time.
template <Index kSize, typename Body>
void in_pieces(Index first, Index count, Body&& body) {
  for (; first + kSize <= count; first += kSize)
    body(first, std::integral_constant<Index, kSize>{});
  if constexpr (kSize > 1) in_pieces<kSize / 2>(first, count, body);
}

constexpr Index kMostProblems = kLanes<double> < 8 ? 2 : 4;  // in one loop, by the registers

// A strip of rows, and one value for each of them in each problem.
class ShortRows {
 public:
  static constexpr Index kRows = 256, kMaxWidth = 40;
  static constexpr Index kStride = kRows + 8;  // between problems; spreads them over the cache

  // Not where most of the first problem's `count` multipliers, if given, are zero.
  template <typename X>
  static bool suit(const X& x, Index problems, const double* multipliers, Index count) {
    return x.width() <= kMaxWidth && problems >= 4 &&
           (!multipliers || 2 * count_zeros(multipliers, count) < count);
  }

  // Calls body(strip, first row, count) over the rows [begin, end).
  template <typename X>
  static GPUSVM_OUTLINE void each(const X& x, Index problems, Index begin, Index end,
                                  Callback<void(ShortRows&, Index, Index)> body) {
    for (ShortRows strip(x.width(), problems); begin < end; begin += kRows) {
      const Index count = std::min(kRows, end - begin);
      if (count < kRows) std::fill(strip.data_.begin(), strip.data_.end(), 0.0);
      for (Index i = 0; i < count; ++i) {
        const auto* row = x.row(begin + i);
        for (Index j = 0; j < x.n_columns; ++j) strip.column(j)[i] = row[j];
      }
      if (x.bias != 0) std::fill_n(strip.column(x.n_columns), count, x.bias);
      body(strip, begin, count);
    }
  }

  double* column(Index j) { return data_.data() + j * kStride; }
  double* values(Index problem) { return column(width_ + problem); }

  // A problem's values = a, times b if that is given.
  GPUSVM_OUTLINE void set(Index problem, const double* a, const double* b, Index count) {
    double* to = values(problem);
#pragma omp simd
    for (Index i = 0; i < count; ++i) to[i] = b ? a[i] * b[i] : a[i];
  }

  // values = W X'.
  GPUSVM_OUTLINE void forward(const double* W) {
    in_pieces<kMostProblems>(0, problems_, [&](Index k, auto size) {
      constexpr Index P = size;
      for (Index i = 0; i < kRows; i += 4 * kStep) {
        Vec<double> sums[P][4];
        for (Index p = 0; p < P; ++p) std::fill_n(sums[p], 4, Vec<double>(0.0));
        for (Index j = 0; j < width_; ++j) {
#pragma GCC unroll 4
          for (Index p = 0; p < P; ++p) {
            const Vec<double> w(W[(k + p) * width_ + j]);
            for (int r = 0; r < 4; ++r)
              sums[p][r] = xsimd::fma(load(column(j) + i + r * kStep), w, sums[p][r]);
          }
        }
#pragma GCC unroll 4
        for (Index p = 0; p < P; ++p) {
          for (int r = 0; r < 4; ++r) sums[p][r].store_aligned(values(k + p) + i + r * kStep);
        }
      }
    });
  }

  // out += values X.
  GPUSVM_OUTLINE void backward(double* out) {
    in_pieces<kMostProblems>(0, problems_, [&](Index k, auto size) {
      in_pieces<4>(0, width_, [&](Index j, auto columns) { add<size, columns>(k, j, out); });
    });
  }

 private:
  static constexpr Index kStep = kLanes<double>;

  ShortRows(Index width, Index problems)
      : width_(width), problems_(problems), data_((width + problems) * kStride) {}

  template <Index P, Index Q>
  void add(Index k, Index j, double* out) {
    Vec<double> sums[P][Q];
    for (Index p = 0; p < P; ++p) std::fill_n(sums[p], Q, Vec<double>(0.0));
    for (Index i = 0; i < kRows; i += kStep) {
#pragma GCC unroll 4
      for (Index p = 0; p < P; ++p) {
        const Vec<double> u = load(values(k + p) + i);
        for (Index q = 0; q < Q; ++q)
          sums[p][q] = xsimd::fma(load(column(j + q) + i), u, sums[p][q]);
      }
    }
#pragma GCC unroll 4
    for (Index p = 0; p < P; ++p) {
#pragma GCC unroll 4
      for (Index q = 0; q < Q; ++q) out[(k + p) * width_ + j + q] += xsimd::reduce_add(sums[p][q]);
    }
  }

  Index width_, problems_;
  std::vector<double, xsimd::aligned_allocator<double, 64>> data_;  // the columns, then the values
};

}  // namespace gpusvm::linear
