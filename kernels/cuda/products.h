// The ways to add one chunk of features to a warp's tile of dot products or distances.
//
// `rows` and `columns` point to tiles in shared memory, laid out as layout.h says.
#pragma once

#include "../common/formulas.h"
#include "layout.h"
#include "operands.h"

namespace gpusvm {

template <typename Real, int fragments>
struct WarpTile {
  Real fragment[2][fragments][4];

  // The lane's row i, and its column e of fragment n.
  __device__ __forceinline__ Real& at(int i, int n, int e) {
    return fragment[i / 2][n][i % 2 * 2 + e];
  }
};

// x.y = hi.lo + lo.hi + hi.hi. Tensor cores truncate as they add, so each chunk starts from zero
// with the small products, and joins the tile by a rounded addition.
template <int steps, bool only_chunk, int fragments>
__device__ __forceinline__ void add_split_halves(WarpTile<float, fragments>& tile, const char* rows,
                                                 const char* columns, int lane) {
  unsigned high[2][steps][4], low[2][steps][4];
#pragma unroll
  for (int m = 0; m < 2; ++m) {
#pragma unroll
    for (int k = 0; k < steps; ++k) {
      load_matrices(high[m][k], rows + half_rows_offset(lane, 16 * m, 2 * k));
      load_matrices(low[m][k], rows + half_rows_offset(lane, 16 * m, 2 * k + 4));
    }
  }
#pragma unroll
  for (int n = 0; n < fragments; ++n) {
    unsigned b[steps][4];
#pragma unroll
    for (int k = 0; k < steps; ++k) {
      load_matrices(b[k], columns + half_columns_offset(lane, 8 * n, 2 * k));
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      float sum[4] = {};
#pragma unroll
      for (int k = 0; k < steps; ++k) {
        multiply_add(sum, high[m][k], b[k][2], b[k][3]);
        multiply_add(sum, low[m][k], b[k][0], b[k][1]);
      }
#pragma unroll
      for (int k = 0; k < steps; ++k) multiply_add(sum, high[m][k], b[k][0], b[k][1]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        tile.fragment[m][n][e] = only_chunk ? sum[e] : tile.fragment[m][n][e] + sum[e];
      }
    }
  }
}

template <int fragments>
__device__ __forceinline__ void add_double_mma(WarpTile<double, fragments>& tile, const char* rows,
                                               const char* columns, int lane) {
  using Pair = Vector<double, 2>;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    Pair a[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      a[i] = *reinterpret_cast<const Pair*>(rows + double_offset(lane, 8 * i, step));
    }
#pragma unroll
    for (int n = 0; n < fragments; ++n) {
      const Pair b = *reinterpret_cast<const Pair*>(columns + double_offset(lane, 8 * n, step));
      multiply_add(tile.fragment[0][n], a[0], a[1], b);
      multiply_add(tile.fragment[1][n], a[2], a[3], b);
    }
  }
}

// Products, or the distance of `kind` by direct differences, over the first `units` of the chunk.
template <bool differences, int kind, typename Real, int fragments>
__device__ __forceinline__ void add_plain(WarpTile<Real, fragments>& tile, const char* rows,
                                          const char* columns, int lane, int units) {
  constexpr int kPerUnit = kUnitBytes / sizeof(Real);
  using Unit = Vector<Real, kPerUnit>;
  // One long float sum would drift, so each chunk has its own.
  constexpr bool kAfresh = sizeof(Real) == 4;
  WarpTile<Real, fragments> fresh = {};
  WarpTile<Real, fragments>& sums = kAfresh ? fresh : tile;
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit) {
    Unit a[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      a[i] = *reinterpret_cast<const Unit*>(rows + unit_offset(lane_row(lane, i), unit));
    }
#pragma unroll
    for (int j = 0; j < 2 * fragments; ++j) {
      const int column = lane_column(lane, j / 2) + j % 2;
      const Unit b = *reinterpret_cast<const Unit*>(columns + unit_offset(column, unit));
#pragma unroll
      for (int k = 0; k < kPerUnit * kLaneRows; ++k) {
        const Real x = a[k % kLaneRows].at[k / kLaneRows], y = b.at[k / kLaneRows];
        Real& sum = sums.at(k % kLaneRows, j / 2, j % 2);
        sum = differences ? sum + distance_term<kind, DeviceMath>(x, y) : fma(x, y, sum);
      }
    }
  }
  if constexpr (kAfresh) {
#pragma unroll
    for (int k = 0; k < 8 * fragments; ++k) {
      tile.fragment[k % 2][k / 8][k / 2 % 4] += fresh.fragment[k % 2][k / 8][k / 2 % 4];
    }
  }
}

// The product or distance of two CSR rows, by walking both in the order of their features.
template <bool differences, int kind>
__device__ __forceinline__ double merge_rows(const Rows& x, int i, const Rows& y, int j) {
  constexpr int kPastEnd = 0x7fffffff;
  const double* x_values = reinterpret_cast<const double*>(x.data);
  const double* y_values = reinterpret_cast<const double*>(y.data);
  Index a = x.indptr[i], b = y.indptr[j];
  const Index a_end = x.indptr[i + 1], b_end = y.indptr[j + 1];
  double sum = 0;
#pragma unroll 1
  while (differences ? a < a_end || b < b_end : a < a_end && b < b_end) {
    const int f = a < a_end ? x.indices[a] : kPastEnd, g = b < b_end ? y.indices[b] : kPastEnd;
    if constexpr (differences) {
      sum += distance_term<kind, DeviceMath>(f <= g ? x_values[a] : 0., g <= f ? y_values[b] : 0.);
    } else if (f == g) {
      sum = fma(x_values[a], y_values[b], sum);
    }
    a += f <= g;
    b += g <= f;
  }
  return sum;
}

}  // namespace gpusvm
