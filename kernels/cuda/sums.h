// The two ways to multiply a warp's tile of K into columns of V.
//
// In each, `copy` brings a tile's weights to shared memory, `take` adds one finished fragment of a
// panel to the sums, and `flush` adds the sums to doubles in global memory. A flush every kTiles
// tiles keeps each float sum to kTermsPerSum terms.
#pragma once

#include "products.h"
#include "tile_job.h"

namespace gpusvm {

using Accumulators = WarpTile<Real, kFragments>;

constexpr int kTermsPerSum = 128;

// The weights of every selected column, in one array for each pass of WEIGHTS columns of V.
struct PackedWeights {
  const Real* data;
  Index positions;

  __device__ __forceinline__ const Real* of_pass() const {
    return data + blockIdx.y * positions * kSums;
  }
};

__device__ __forceinline__ double* partial_sums(const Partials& partials, const TileJob& job,
                                                int row) {
  return partials.at(job.problem, job.split, job.first_row + row) + blockIdx.y * kSums;
}

// A multiply-add for each entry and weight. A column's weights lie side by side. WEIGHTS is 1, 2,
// 6, 10 or 14, so that the four lanes of a row read different banks.
//
// On high halves, the first weight only feeds an error bound. That is tighter from the squares of
// the entries, which it gets at the widths that never take a second pass.
struct PlainSums {
  static constexpr int kTiles =
      sizeof(Real) == 4 || kIsPair<Real> ? kTermsPerSum / (kColumns / 4) : 1 << 30;

  static constexpr bool kSquares = kMethod == kHighHalves && kSums <= 6;

  Real sums[kLaneRows][kSums] = {};

  static __device__ __forceinline__ void copy(ColumnValues& values, const PackedWeights& weights,
                                              const TileJob& job, int first_column) {
    using Some = Vector<Real, kSums % 2 ? 1 : 2>;
    constexpr int kPerColumn = kSums % 2 ? kSums : kSums / 2;
    const Some* from = reinterpret_cast<const Some*>(weights.of_pass()) +
                       (job.column_begin + first_column) * kPerColumn;
    const unsigned wanted = min(job.n_columns - first_column, kColumns) * kPerColumn;
    in_turns<kColumns * kPerColumn>([&](int first) {
      const unsigned w = first + copy_thread();
      start_copy<sizeof(Some)>(shared_address(values.weights) + w * sizeof(Some),
                               from + min(w, wanted - 1), w < wanted);
    });
  }

  __device__ __forceinline__ void take(Accumulators& panel, int n, const ColumnValues& values,
                                       int column) {
    const auto* pairs = reinterpret_cast<const Vector<Real, 2 * kSums>*>(values.weights);
    const Real* weights = pairs[column / 2 + threadIdx.x % 4 + 4 * n].at;
#pragma unroll
    for (int k = 0; k < 2 * kLaneRows; ++k) {
      const int e = k / kLaneRows, i = k % kLaneRows;
#pragma unroll
      for (int w = 0; w < kSums; ++w) {
        const Real entry = panel.at(i, n, e), term = kSquares && w == 0 ? entry * entry : entry;
        sums[i][w] = fma(term, weights[e * kSums + w], sums[i][w]);
      }
    }
  }

  // Four lanes hold parts of the same four rows; they trade parts until each has one whole row.
  __device__ __forceinline__ void flush(const Partials& partials, const TileJob& job,
                                        bool first_time) {
    const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
    const auto trade = [](Real first, Real second, bool keep_second, int distance) {
      return (keep_second ? second : first) +
             __shfl_xor_sync(kAllLanes, keep_second ? first : second, distance);
    };
    const int row = own_row(threadIdx.x % 4);
    double* out = partial_sums(partials, job, row);
#pragma unroll
    for (int w = 0; w < kSums; ++w) {
      const Real top = trade(sums[0][w], sums[1][w], odd, 1);
      const Real bottom = trade(sums[2][w], sums[3][w], odd, 1);
      const double sum = double(trade(top, bottom, upper, 2));
      if (row < job.n_rows) out[w] = first_time ? sum : out[w] + sum;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) sums[i][w] = 0;
    }
  }
};

#if SPLIT_WEIGHTS
// K times V on the tensor cores, with entries and weights both split in halves. The first
// product's result has the layout of this one's left operand, so K never leaves its registers.
//
// Weights come in runs of eight: the run's high halves for every column, then its low halves.
struct SplitSums {
  static constexpr int kTiles = kTermsPerSum / ((kColumns + 31) / 32), kRuns = kWeights / 8;

  // Tensor cores truncate as they add, so every 32 columns start from zero.
  float sums[2][kRuns][4] = {}, fresh[2][kRuns][4];

  static __device__ __forceinline__ void copy(ColumnValues& values, const PackedWeights& weights,
                                              const TileJob& job, int first_column) {
    using Unit = Vector<Real, kUnitBytes / sizeof(Real)>;
    const Unit* from =
        reinterpret_cast<const Unit*>(weights.of_pass()) + job.column_begin + first_column;
    const unsigned wanted = job.n_columns - first_column;
    in_turns<2 * kRuns * kColumns>([&](int first) {
      const unsigned unit = first + copy_thread(), j = unit % kColumns;
      start_copy<kUnitBytes>(shared_address(values.weights) + unit * kUnitBytes,
                             from + unit / kColumns * weights.positions + min(j, wanted - 1),
                             j < wanted);
    });
  }

  __device__ __forceinline__ void take(Accumulators& panel, int n, const ColumnValues& values,
                                       int column) {
    if (n % 2 == 0) return;
    unsigned high[2][4], low[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = panel.fragment[i / 4][n - 1 + i / 2 % 2] + i % 2 * 2;
      const auto eleven_bits = [](float x) { return __int_as_float(__float_as_int(x) & -0x2000); };
      const float first = eleven_bits(pair[0]), second = eleven_bits(pair[1]);
      high[i / 4][i % 4] = to_halves(first, second);
      low[i / 4][i % 4] = to_halves(pair[0] - first, pair[1] - second);
    }
    const unsigned address = shared_address(values.weights) + column * kUnitBytes +
                             half_weights_offset(threadIdx.x % 32, kColumns);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      unsigned b[4];
      load_transposed(b, address + (2 * run * kColumns + n / 2 * 16) * kUnitBytes);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        float (&sum)[4] = fresh[m][run];
        if (n % 4 == 1) sum[0] = sum[1] = sum[2] = sum[3] = 0;
        multiply_add(sum, low[m], b[0], b[1]);
        multiply_add(sum, high[m], b[2], b[3]);
        multiply_add(sum, high[m], b[0], b[1]);
#pragma unroll
        for (int e = 0; e < 4 * (n % 4 == 3 || n == kFragments - 1); ++e) sums[m][run][e] += sum[e];
      }
    }
  }

  __device__ __forceinline__ void flush(const Partials& partials, const TileJob& job,
                                        bool first_time) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      auto* out = reinterpret_cast<Vector<double, 2>*>(partial_sums(partials, job, own_row(i)));
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float* pair = sums[i / 2][run] + i % 2 * 2;
        if (own_row(i) < job.n_rows) {
          Vector<double, 2>& both = out[4 * run + threadIdx.x % 4];
          const Vector<double, 2> before = first_time ? Vector<double, 2>{} : both;
          both = {before.at[0] + pair[0], before.at[1] + pair[1]};
        }
        pair[0] = pair[1] = 0;
      }
    }
  }
};
using WeightedSums = SplitSums;
#else
using WeightedSums = PlainSums;
#endif

}  // namespace gpusvm
