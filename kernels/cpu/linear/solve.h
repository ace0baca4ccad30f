// Newton systems. LAPACK's idle threads would spin against the products' between steps, which
// costs far more than these factorisations do.
#pragma once

#include <cmath>

#include "cpu/core/simd.h"
#include "cpu/linear/products.h"

namespace gpusvm::linear {

// The Cholesky factor of H + diag(ridge), where entry(i, j) gives the semidefinite H.
//
// Layout: panels of kHeight rows, each column by column up to the end of its diagonal block.
// Order:  an entry's sums depend on its place alone, never on the threads.
class Cholesky {
 public:
  template <typename Entry>
  Cholesky(Job& job, Index order, Entry&& entry, const double* ridge)
      : order_(order), panels_(ceil_div(order, kHeight)), inverse_(panels_ * kHeight) {
    factorise(job, ridge, [&](Index j, Index top, Index count, double* out) {
#pragma omp simd
      for (Index r = 0; r < count; ++r) out[r] = entry(j, top + r);
    });
  }

  // Overwrites b with the solution.
  GPUSVM_OUTLINE void solve(double* b) {
    std::vector<double> x(b, b + order_);
    x.resize(inverse_.size());
    for (Index top = 0; top < order_; top += kHeight) {
      const double* L = panel(top / kHeight);
      double own[kHeight];
      std::copy_n(&x[top], kHeight, own);
      for (Index j = 0; j < std::min(top + kHeight, order_); ++j) {
        if (j >= top) x[j] = own[j - top] * inverse_[j];
#pragma omp simd
        for (Index r = 0; r < kHeight; ++r) own[r] -= L[j * kHeight + r] * x[j];
      }
    }
    for (Index top = (panels_ - 1) * kHeight; top >= 0; top -= kHeight) {
      const double* L = panel(top / kHeight);
      double own[kHeight] = {};
      for (Index j = std::min(top + kHeight, order_) - 1; j >= 0; --j) {
        Vec<double> sum(0.0);
        for (Index r = 0; r < kHeight; r += kWidth)
          sum += load(L + j * kHeight + r) * load(own + r);
        x[j] -= xsimd::reduce_add(sum);
        if (j >= top) b[j] = own[j - top] = x[j] * inverse_[j];
      }
    }
  }

  // The inverse of the factor, row-major. Its transpose is what the factor of [[H, I], [I, .]] has
  // below this one.
  void invert(Job& job, double* out) {
    job.parallel_for(panels_, order_ > 128 ? max_threads() : 1, [&](Index own, int) {
      const Index top = own * kHeight, height = std::min(kHeight, order_ - top);
      const Buffer<double> L(panels_ * kHeight * kHeight);
      std::fill_n(L.data(), panels_ * kHeight * kHeight, 0.0);
      for (Index r = 0; r < height; ++r) L[(top + r) * kHeight + r] = 1;
      for (Index other = own; other < panels_; ++other) eliminate(L.data(), top, other, nullptr);
      for (Index j = 0; j < order_; ++j)
        std::copy_n(&L[j * kHeight], height, out + j * order_ + top);
    });
  }

 private:
  static constexpr Index kWidth = kLanes<double>, kVectors = 3, kHeight = kVectors * kWidth;
  static constexpr Index kBand = 48 / kHeight;  // panels whose columns are filled together

  double* panel(Index k) { return factor_.data() + kHeight * kHeight * k * (k + 1) / 2; }

  // column(j, top, count, out) writes `count` entries of column j, from row `top` on.
  using Column = Callback<void(Index, Index, Index, double*)>;

  GPUSVM_OUTLINE void factorise(Job& job, const double* ridge, Column column) {
    factor_.reserve(kHeight * kHeight * panels_ * (panels_ + 1) / 2);
    for (Index first = 0; first < panels_ && !job.stopped(); first += kBand) {
      const Index last = std::min(first + kBand, panels_);
      const auto fill = [&](Index own) {
        for (Index other = first; other < std::min(last, own + 1); ++other) {
          fill_block(column, own, other, ridge);
        }
      };
      for (Index own = first; own < last; ++own) fill(own);
      const bool threaded = (panels_ - last) * (last + 2) * kHeight * kHeight > 16384;
      job.parallel_for(panels_ - last, threaded ? max_threads() : 1,
                       [&](Index task, int) { fill(last + task); });
    }
  }

  // The rows of one panel, in the columns that match the rows of another.
  void fill_block(Column column, Index own, Index other, const double* ridge) {
    double* const L = panel(own);
    const Index top = own * kHeight, left = other * kHeight, end = std::min(left + kHeight, order_);
    const Index height = std::min(kHeight, order_ - top);
    std::fill_n(L + left * kHeight, kHeight * kHeight, 0.0);
    for (Index j = left; j < end; ++j) column(j, top, height, L + j * kHeight);
    eliminate(L, 0, other, own == other ? ridge : nullptr);
  }

  // Finishes the columns of L that match panel `other`; those before `start` are zero. A `ridge`
  // marks the block on the diagonal, where the pivots are found.
  GPUSVM_OUTLINE void eliminate(double* L, Index start, Index other, const double* ridge) {
    const Index top = other * kHeight, end = std::min(top + kHeight, order_);
    for (Index j = top; j < end; j += kWidth) {
      const double* across = panel(other) + (j - top);
      Vec<double> sums[kWidth][kVectors];
      const auto subtract = [&](Index t, Index first) {
        Vec<double> column[kVectors];
        for (Index v = 0; v < kVectors; ++v) column[v] = load(L + t * kHeight + v * kWidth);
#pragma GCC unroll 8
        for (Index c = first; c < kWidth; ++c) {
          const Vec<double> scale(across[t * kHeight + c]);
          for (Index v = 0; v < kVectors; ++v)
            sums[c][v] = xsimd::fnma(column[v], scale, sums[c][v]);
        }
      };
#pragma GCC unroll 8
      for (Index c = 0; c < kWidth; ++c) {
        for (Index v = 0; v < kVectors; ++v) sums[c][v] = load(L + (j + c) * kHeight + v * kWidth);
      }
      for (Index t = start; t < j; ++t) subtract(t, 0);
#pragma GCC unroll 8
      for (Index c = 0; c < kWidth; ++c) {
        double* const column = L + (j + c) * kHeight;
        if (ridge && j + c < end) {
          for (Index v = 0; v < kVectors; ++v) sums[c][v].store_aligned(column + v * kWidth);
          // Only rounding can take a pivot below the ridge.
          inverse_[j + c] = 1 / std::sqrt(std::max(column[j + c - top], 0.0) + ridge[j + c]);
        }
        for (Index v = 0; v < kVectors; ++v) {
          (sums[c][v] * inverse_[j + c]).store_aligned(column + v * kWidth);
        }
        if (ridge) std::fill_n(column, j + c - top + 1, 0.0);
        subtract(j + c, c + 1);
      }
    }
  }

  Index order_, panels_;
  Buffer<double> factor_;        // zero on and above the diagonal
  std::vector<double> inverse_;  // of the diagonal
};

}  // namespace gpusvm::linear
