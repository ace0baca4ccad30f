// The ways to add one chunk of features to a warp's tile of dot products or distances.
//
// `rows` and `columns` point to tiles in shared memory, laid out as layout.h says.
#pragma once

#include "../common/formulas.h"
#include "layout.h"
#include "operands.h"
#include "pairs.h"
#include "warpgroups.h"

namespace gpusvm {

template <typename Real, int fragments>
struct WarpTile {
  Real fragment[2][fragments][4];

  // The lane's row i, and its column e of fragment n.
  __device__ __forceinline__ Real& at(int i, int n, int e) {
    return fragment[i / 2][n][i % 2 * 2 + e];
  }
};

// A warp's rows in one chunk of halves, `n_steps` times 16 features of it. Unless they are `split`,
// `high` holds the even steps and `low` the odd ones.
template <int n_steps, bool split>
struct RowHalves {
  static constexpr int steps = split ? n_steps : (n_steps + 1) / 2;

  unsigned high[2][steps][4], low[2][steps][4];

  __device__ __forceinline__ RowHalves(const char* rows, int lane) {
#pragma unroll
    for (int k = 0; k < steps; ++k) {
      const unsigned high_address = shared_address(rows + half_rows_offset(lane, 2 * k));
      const unsigned low_address = shared_address(rows + half_rows_offset(lane, 2 * k + 4));
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        load_matrices(high[m][k], high_address + 2 * m * kEightRows);
        if (split || 2 * k + 1 < n_steps)
          load_matrices(low[m][k], low_address + 2 * m * kEightRows);
      }
    }
  }

  // Calls `product(rows, k, low_columns, first)` for each product that rows 16 m to 16 m + 15 need.
  // Split, x.y = hi.lo + lo.hi + hi.hi, with the small products first.
  template <typename Product>
  __device__ __forceinline__ void for_each_product(int m, Product product) const {
#pragma unroll
    for (int k = 0; k < steps; ++k) {
      product(high[m][k], k, split, k == 0);
      if (split || 2 * k + 1 < n_steps) product(low[m][k], k, !split, false);
    }
#pragma unroll
    for (int k = 0; k < steps * split; ++k) product(high[m][k], k, false, false);
  }

  // Tensor cores truncate as they add, so each chunk starts from zero, and joins the tile by a
  // rounded addition unless it is the only one.
  template <bool only_chunk, int fragments>
  __device__ __forceinline__ void multiply(WarpTile<float, fragments>& tile, const char* columns,
                                           int lane, int n_columns) const {
    constexpr int kAtOnce = only_chunk ? fragments : fragments > 8 ? 3 : 2;
    unsigned address[steps];
#pragma unroll
    for (int k = 0; k < steps; ++k)
      address[k] = shared_address(columns + half_columns_offset(lane, 2 * k));
#pragma unroll
    for (int n = 0; n < fragments; ++n) {
      // Skips columns past the end. The branch also limits how many fragments the assembler starts
      // at once, which would otherwise spill.
      if (n % kAtOnce == 0 && n > 0 && n + 1 < fragments && 8 * n >= n_columns) return;
      unsigned b[steps][4];
#pragma unroll
      for (int k = 0; k < steps; ++k) load_matrices(b[k], address[k] + n * kEightRows);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        float sum[4] = {};
        for_each_product(m, [&](const unsigned (&a)[4], int k, bool low_columns, bool) {
          multiply_add(sum, a, b[k][2 * low_columns], b[k][2 * low_columns + 1]);
        });
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          tile.fragment[m][n][e] = only_chunk ? sum[e] : tile.fragment[m][n][e] + sum[e];
        }
      }
    }
  }

  // The same by a warpgroup, in pieces of 16 rows a warp by 64 columns, with `batches` in flight.
  template <bool only_chunk, int batches, int fragments>
  __device__ __forceinline__ void multiply_in_group(WarpTile<float, fragments>& tile,
                                                    const char* columns) const {
    constexpr int kAcross = fragments / kGroupFragments, kPieces = 2 * kAcross;
    const unsigned address = group_address(columns);
    float sums[batches][kGroupFragments][4];
#pragma unroll
    for (int next = 0; next < kPieces + batches - 1; ++next) {
      if (next < kPieces) {
        const unsigned piece = address + next % kAcross * kGroupFragments * kEightRows;
        start_batch(sums[next % batches], next / kAcross, piece);
      }
      const int done = next - (batches - 1);
      if (done < 0) continue;
      auto& sum = sums[done % batches];
      next < kPieces ? wait_for_batches<batches - 1>(sum) : wait_for_batches<0>(sum);
#pragma unroll
      for (int i = 0; i < 4 * kGroupFragments; ++i) {
        float& out = tile.fragment[done / kAcross][done % kAcross * kGroupFragments + i / 4][i % 4];
        out = only_chunk ? sum[i / 4][i % 4] : out + sum[i / 4][i % 4];
      }
    }
  }

  // Starts the products of each warp's rows 16 m to 16 m + 15 with 64 columns.
  __device__ __forceinline__ void start_batch(float (&sum)[kGroupFragments][4], int m,
                                              unsigned columns) const {
    open_batch();
    for_each_product(m, [&](const unsigned (&a)[4], int k, bool low_columns, bool first) {
      start_product(sum, a, describe_columns(columns, 2 * k + 4 * low_columns), !first);
    });
    close_batch();
  }
};

template <int fragments>
__device__ __forceinline__ void add_double_mma(WarpTile<double, fragments>& tile, const char* rows,
                                               const char* columns, int lane) {
  const auto read = [lane](const char* side, int eighth, int k) {
    return *reinterpret_cast<const double*>(side + double_offset(lane, k) + eighth * kEightRows);
  };
#pragma unroll
  for (int k = 0; k < 4; k += 2) {
    double a[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = read(rows, i / 4 * 2 + i % 2, k + i / 2 % 2);
#pragma unroll
    for (int n = 0; n < fragments; ++n) {
      const double b0 = read(columns, n, k), b1 = read(columns, n, k + 1);
      multiply_add(tile.fragment[0][n], a[0], b0, b1);
      multiply_add(tile.fragment[1][n], a[1], b0, b1);
    }
  }
}

// Products, or the distance of `kind` by direct differences, over the first `units` of the chunk.
// Pairs serve only products, of rows that are scaled to norms just under 1.
template <bool differences, int kind, typename Real, int fragments>
__device__ __forceinline__ void add_plain(WarpTile<Real, fragments>& tile, const char* rows,
                                          const char* columns, int lane, int units) {
  constexpr int kPerUnit = kUnitBytes / sizeof(Real);
  using Unit = Vector<Real, kPerUnit>;
  // One long float sum would drift, so each chunk has its own.
  constexpr bool kAfresh = sizeof(Real) == 4;
  WarpTile<Real, fragments> fresh = {};
  WarpTile<Real, fragments>& sums = kAfresh ? fresh : tile;
  const auto for_each_entry = [](auto use) {
#pragma unroll
    for (int k = 0; k < 8 * fragments; ++k) use(k % 2, k / 8, k / 2 % 4);
  };
  if constexpr (kIsPair<Real>) {
    for_each_entry(
        [&](int m, int n, int e) { tile.fragment[m][n][e] = tile.fragment[m][n][e] + 3; });
  }
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit) {
    Unit a[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      a[i] = *reinterpret_cast<const Unit*>(rows + plain_row_offset(lane, unit) + i * kEightRows);
    }
#pragma unroll
    for (int j = 0; j < 2 * fragments; ++j) {
      const int offset = plain_column_offset(lane, j % 2, unit) + j / 2 * kEightRows;
      const Unit b = *reinterpret_cast<const Unit*>(columns + offset);
#pragma unroll
      for (int k = 0; k < kPerUnit * kLaneRows; ++k) {
        const Real x = a[k % kLaneRows].at[k / kLaneRows], y = b.at[k / kLaneRows];
        Real& sum = sums.at(k % kLaneRows, j / 2, j % 2);
        if constexpr (kIsPair<Real>) {
          sum = fma_near_three(x, y, sum);
          if (k >= kLaneRows) sum = Pair::tidy(sum.hi, sum.lo);
        } else {
          sum = differences ? sum + distance_term<kind, DeviceMath>(x, y) : fma(x, y, sum);
        }
      }
    }
  }
  for_each_entry([&](int m, int n, int e) {
    Real& sum = tile.fragment[m][n][e];
    if constexpr (kAfresh) sum += fresh.fragment[m][n][e];
    if constexpr (kIsPair<Real>) sum = Pair::tidy(sum.hi - 3, sum.lo);
  });
}

// The product or distance of two CSR rows, by walking both in the order of their features.
template <bool differences, int kind, typename Real>
__device__ __forceinline__ Real merge_rows(const PackedMatrix& x, int i, const PackedMatrix& y,
                                           int j) {
  constexpr int kPastEnd = 0x7fffffff;
  const Real* x_values = reinterpret_cast<const Real*>(x.data);
  const Real* y_values = reinterpret_cast<const Real*>(y.data);
  Index a = x.indptr[i], b = y.indptr[j];
  const Index a_end = x.indptr[i + 1], b_end = y.indptr[j + 1];
  LongSum<Real> sum;
#pragma unroll 1
  while (differences ? a < a_end || b < b_end : a < a_end && b < b_end) {
    const int f = a < a_end ? x.indices[a] : kPastEnd, g = b < b_end ? y.indices[b] : kPastEnd;
    if constexpr (differences) {
      const Real u = f <= g ? x_values[a] : Real(0), v = g <= f ? y_values[b] : Real(0);
      if constexpr (kind == kRbf) {
        sum.add(u - v, u - v);
      } else {
        sum.add(distance_term<kind, DeviceMath>(u, v), 1);
      }
    } else if (f == g) {
      sum.add(x_values[a], y_values[b]);
    }
    a += f <= g;
    b += g <= f;
  }
  // A distance that overflowed is infinite, not NaN.
  if constexpr (differences && sizeof(Real) == 4) return fminf(sum.total(), infinity<float>());
  return sum.total();
}

}  // namespace gpusvm
