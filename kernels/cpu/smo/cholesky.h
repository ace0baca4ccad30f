// The Cholesky factor of a matrix that gains and loses one row and column at a time.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/core/simd.h"

namespace gpusvm {

// The upper triangular R with R'R equal to the matrix.
class UpdatedCholesky {
 public:
  void reset(Index capacity) {
    size_ = 0, stride_ = round_up(capacity, 16) + 8;
    values_.reserve(capacity * stride_), inverses_.resize(capacity);
  }

  Index size() const { return size_; }

  // Solves R'y = b in place.
  void solve_transposed(double* __restrict y) const {
    const Index n = size_;
    Index i = 0;
    for (; i + 4 <= n; i += 4) {
      const double *a = row(i), *b = row(i + 1), *c = row(i + 2), *d = row(i + 3);
      const double p = y[i] *= inverses_[i];
      const double q = y[i + 1] = (y[i + 1] - p * a[i + 1]) * inverses_[i + 1];
      const double r = y[i + 2] = (y[i + 2] - p * a[i + 2] - q * b[i + 2]) * inverses_[i + 2];
      const double s = y[i + 3] =
          (y[i + 3] - p * a[i + 3] - q * b[i + 3] - r * c[i + 3]) * inverses_[i + 3];
      for (Index j = i + 4; j < n; ++j) y[j] -= p * a[j] + q * b[j] + r * c[j] + s * d[j];
    }
    for (; i < n; ++i) {
      y[i] *= inverses_[i];
      for (Index j = i + 1; j < n; ++j) y[j] -= y[i] * row(i)[j];
    }
  }

  // Solves R x = y in place.
  void solve(double* __restrict x) const {
    const Index n = size_;
    Index end = n;
    for (; end % 4; --end) {
      for (Index j = end; j < n; ++j) x[end - 1] -= row(end - 1)[j] * x[j];
      x[end - 1] *= inverses_[end - 1];
    }
    for (Index i = end - 4; i >= 0; i -= 4) {
      const double *a = row(i), *b = row(i + 1), *c = row(i + 2), *d = row(i + 3);
      double p = 0, q = 0, r = 0, s = 0;
#pragma omp simd reduction(+ : p, q, r, s)
      for (Index j = i + 4; j < n; ++j) {
        p += a[j] * x[j], q += b[j] * x[j], r += c[j] * x[j], s += d[j] * x[j];
      }
      s = x[i + 3] = (x[i + 3] - s) * inverses_[i + 3];
      r = x[i + 2] = (x[i + 2] - r - s * c[i + 3]) * inverses_[i + 2];
      q = x[i + 1] = (x[i + 1] - q - s * b[i + 3] - r * b[i + 2]) * inverses_[i + 1];
      x[i] = (x[i] - p - s * a[i + 3] - r * a[i + 2] - q * a[i + 1]) * inverses_[i];
    }
  }

  // `column` is the matrix's new column after `solve_transposed`.
  void append(const double* column, double diagonal) {
    for (Index i = 0; i < size_; ++i) row(i)[size_] = column[i];
    row(size_)[size_] = diagonal, inverses_[size_] = 1 / diagonal;
    ++size_;
  }

  // Drops row and column k. Calls rotate(i, cosine, sine) for each rotation of rows i and i + 1,
  // which the caller applies to its solutions of R'y = b before dropping their last entries.
  template <typename Rotate>
  void remove(Index k, Rotate&& rotate) {
    const Index n = --size_;
    for (Index i = 0; i <= k; ++i) std::copy(row(i) + k + 1, row(i) + n + 1, row(i) + k);
    for (Index i = k; i < n; ++i) {
      double *upper = row(i), *lower = row(i + 1);
      const double inverse = 1 / std::sqrt(upper[i] * upper[i] + lower[i + 1] * lower[i + 1]);
      const double cosine = upper[i] * inverse, sine = lower[i + 1] * inverse;
      inverses_[i] = inverse;
#pragma omp simd
      for (Index j = i; j < n; ++j) {
        const double above = upper[j], below = lower[j + 1];
        upper[j] = cosine * above + sine * below, lower[j] = cosine * below - sine * above;
      }
      rotate(i, cosine, sine);
    }
  }

 private:
  double* row(Index i) const { return &values_[i * stride_]; }

  Index size_, stride_;
  Buffer<double> values_;
  std::vector<double> inverses_;
};

}  // namespace gpusvm
