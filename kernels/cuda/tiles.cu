// Tiles of K over a ragged batch of row and column sets, either stored or multiplied into weights.
//
// Launch:    one block per (problem, tile of rows, slab of columns), the slab varying fastest so
//            that neighbouring blocks share their rows in L2; blockIdx.y picks WEIGHTS columns of
//            V. Warps split the rows, so none needs another's sums.
// Layout:    STAGES chunks of both sides are in flight in shared memory.
// Precision: a lane sums at most kTermsPerSum terms in float before they are added up in double.
// Order:     fixed by the shapes, without atomics.
//
// Macros:    KIND, METHOD; REAL, the type computed in; STORED, the type that K is stored in;
//            WEIGHTS, or 0 to store K; STEPS, the 16-feature steps in a row of split
//            halves, or 0 if it has several chunks; WARPS, COLUMNS, STAGES and BLOCKS, the tiling.
#include "products.h"

namespace gpusvm {

using Real = REAL;
using Stored = STORED;

constexpr int kKind = KIND, kMethod = METHOD, kWeights = WEIGHTS, kStages = STAGES;
constexpr int kThreads = 32 * WARPS, kRows = kWarpRows * WARPS, kColumns = COLUMNS;
constexpr int kFragments = kColumns / 8, kSums = kWeights ? kWeights : 1;
constexpr int kTermsPerSum = 128;
// Where a tile fills half of the registers, many sums cannot outlive it without spilling.
constexpr bool kCrowded = kColumns * sizeof(Real) >= 512 && kWeights > 2;
constexpr int kTilesPerSum = kCrowded            ? 1
                             : sizeof(Real) == 4 ? kTermsPerSum / (2 * kFragments)
                                                 : 1 << 30;
constexpr bool kPacked = kMethod <= kDifferences, kUsesTerms = kMethod < kDifferences;
constexpr bool kIsDistance = kKind == kRbf || kKind == kLaplacian || kKind == kChi2;

using Tile = WarpTile<Real, kFragments>;

struct Terms {
  Real norm2, scale;
};

struct alignas(128) Stage {
  char rows[kPacked ? kRows * kChunkBytes : 128];
  char columns[kPacked ? kColumns * kChunkBytes : 128];
  // By pairs of columns. WEIGHTS is 1, or 2 past a multiple of 4: pairs then differ in their banks.
  Vector<Terms, 2> terms[kColumns / 2];
  Vector<Real, 2 * kSums> weights[kColumns / 2];
};

struct Formula {
  const double* gammas;  // per problem; `gamma` if null
  Index gamma_stride;
  double gamma, coef0;
  Index degree, features;
};

// Turns a lane's dot products or distances into kernel entries.
struct Finisher {
  Real gamma, coef0, decay_rate, row_scale[kLaneRows], row_offset[kLaneRows];
  int degree;

  __device__ __forceinline__ Real operator()(Real sum, int i, Terms column) const {
    if constexpr (kMethod == kLookup) {
      return sum;
    } else if constexpr (kIsDistance && !kUsesTerms) {
      return decay<DeviceMath>(sum, decay_rate);
    } else {
      const Real scale = kMethod == kSplitHalves ? row_scale[i] * column.scale : row_scale[i];
      if constexpr (kKind == kRbf) {
        return expanded_rbf<DeviceMath>(sum, scale, fma(decay_rate, column.norm2, row_offset[i]));
      }
      const Real dot = kMethod == kSplitHalves ? sum * scale : sum;
      if constexpr (kKind == kPoly) return polynomial(dot, gamma, coef0, degree);
      if constexpr (kKind == kSigmoid) return sigmoid<DeviceMath>(dot, gamma, coef0);
      return dot;
    }
  }
};

// One block's share of the work.
struct Job {
  Index problem, split, row_begin, column_begin;  // the last two are positions in the subsets
  int first_row, n_rows, first_column, n_columns;
};

__device__ __forceinline__ Job job_of_block(const Subset& rows, const Subset& columns,
                                            const Partials& partials) {
  const unsigned splits = partials.splits, row_tiles = (rows.size + kRows - 1) / kRows;
  Job job;
  job.split = blockIdx.x % splits;
  job.problem = blockIdx.x / splits / row_tiles;
  job.first_row = blockIdx.x / splits % row_tiles * kRows;
  job.first_column = job.split * partials.slab;
  job.n_rows = min(rows.count_of(job.problem) - job.first_row, kRows);
  job.n_columns = min(columns.count_of(job.problem) - job.first_column, int(partials.slab));
  job.row_begin = rows.begin_of(job.problem) + job.first_row;
  job.column_begin = columns.begin_of(job.problem) + job.first_column;
  return job;
}

// Positions past the last column repeat it, with a weight of zero.
__device__ __forceinline__ int column_id(const Subset& columns, const Job& job, int column) {
  return columns.row_at(job.column_begin + min(column, job.n_columns - 1));
}

template <int count, typename RowId>
__device__ __forceinline__ void copy_chunk(char* tile, const Rows& matrix, int chunk,
                                           RowId row_id) {
  const char* from = matrix.data + Index(chunk) * kChunkBytes + threadIdx.x % 8 * kUnitBytes;
#pragma unroll
  for (int first = 0; first < count * kUnitsPerChunk; first += kThreads) {
    const int copy = first + threadIdx.x;
    if (count * kUnitsPerChunk % kThreads && copy >= count * kUnitsPerChunk) break;
    start_copy<kUnitBytes>(tile + copy_offset(copy), from + row_id(copy / 8) * matrix.stride);
  }
}

__device__ __forceinline__ void copy_column_values(Stage& stage, const Rows& y,
                                                   const Subset& columns, const Job& job,
                                                   const Real* weights, int first) {
  if constexpr (kUsesTerms) {
    for (int j = threadIdx.x; j < kColumns; j += kThreads) {
      const Terms* from = static_cast<const Terms*>(y.terms) + column_id(columns, job, first + j);
      start_copy<sizeof(Terms)>(&stage.terms[j / 2].at[j % 2], from);
    }
  }
  if constexpr (kWeights > 0) {
    constexpr int kAtOnce = kWeights % 2 ? 1 : 2;
    const Real* from = weights + (job.column_begin + first) * kWeights;
    const int wanted = min(job.n_columns - first, kColumns) * kWeights;
    for (int w = kAtOnce * threadIdx.x; w < kColumns * kWeights; w += kAtOnce * kThreads) {
      start_copy<kAtOnce * sizeof(Real)>(reinterpret_cast<Real*>(stage.weights) + w,
                                         from + (w < wanted ? w : 0), w < wanted);
    }
  }
}

template <typename Tile>
__device__ __forceinline__ void add_chunk(Tile& tile, const Stage& stage, int features_left) {
  const char* rows = stage.rows + threadIdx.x / 32 * kWarpRows * kChunkBytes;
  const int lane = threadIdx.x % 32;
  if constexpr (kMethod == kSplitHalves) {
    add_split_halves<STEPS ? STEPS : 2, STEPS != 0>(tile, rows, stage.columns, lane);
  } else if constexpr (kMethod == kDoubleMma) {
    add_double_mma(tile, rows, stage.columns, lane);
  } else {
    constexpr int kPerUnit = kUnitBytes / sizeof(Real);
    const int units = min((features_left + kPerUnit - 1) / kPerUnit, kUnitsPerChunk);
    add_plain<kMethod == kDifferences, kKind>(tile, rows, stage.columns, lane, units);
  }
}

// A stored matrix is symmetric, and is read along the rows of `y`, where lanes are neighbours.
__device__ __forceinline__ Real unpacked_entry(const Rows& x, int i, const Rows& y, int j) {
  if constexpr (kMethod == kSparse) return merge_rows<kIsDistance, kKind>(x, i, y, j);
  const char* row = y.data + j * y.stride;
  return y.is_double ? reinterpret_cast<const double*>(row)[i]
                     : reinterpret_cast<const float*>(row)[i];
}

__device__ __forceinline__ int own_row(int i) {
  return threadIdx.x / 32 * kWarpRows + lane_row(threadIdx.x % 32, i);
}

__device__ __forceinline__ void store_tile(Tile& tile, const Stage& stage, const Finisher& finish,
                                           const Target& target, const Job& job, int first) {
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    if (own_row(i) >= job.n_rows) continue;
    Stored* row = static_cast<Stored*>(target.data) + job.first_column + first +
                  target.offset(job.problem, job.first_row + own_row(i));
    const bool aligned = reinterpret_cast<Index>(row) % (2 * sizeof(Stored)) == 0;
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      const int j = lane_column(threadIdx.x % 32, n), left = job.n_columns - first - j;
      const Vector<Terms, 2> terms = stage.terms[j / 2];
      const Vector<Stored, 2> pair = {Stored(finish(tile.at(i, n, 0), i, terms.at[0])),
                                      Stored(finish(tile.at(i, n, 1), i, terms.at[1]))};
      const bool together = aligned && left > 1;
      if (together) *reinterpret_cast<Vector<Stored, 2>*>(row + j) = pair;
      if (!together && left > 0) row[j] = pair.at[0];
      if (!together && left > 1) row[j + 1] = pair.at[1];
    }
  }
}

__device__ __forceinline__ void weigh_tile(Tile& tile, const Stage& stage, const Finisher& finish,
                                           Real (&sums)[kLaneRows][kSums]) {
#pragma unroll
  for (int n = 0; n < kFragments; ++n) {
    const int pair = lane_column(threadIdx.x % 32, n) / 2;
    const Vector<Terms, 2> terms = stage.terms[pair];
    const Vector<Real, 2 * kSums> weights = stage.weights[pair];
#pragma unroll
    for (int k = 0; k < 2 * kLaneRows; ++k) {
      const int e = k / kLaneRows, i = k % kLaneRows;
      const Real entry = finish(tile.at(i, n, e), i, terms.at[e]);
#pragma unroll
      for (int w = 0; w < kSums; ++w)
        sums[i][w] = fma(entry, weights.at[e * kSums + w], sums[i][w]);
    }
  }
}

// Four lanes hold parts of the same four rows; they trade parts until each has one whole row.
__device__ __forceinline__ void flush_sums(Real (&sums)[kLaneRows][kSums], const Partials& partials,
                                           const Job& job, bool first_time) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  const auto trade = [](Real first, Real second, bool keep_second, int distance) {
    return (keep_second ? second : first) +
           __shfl_xor_sync(kAllLanes, keep_second ? first : second, distance);
  };
  const int row = own_row(threadIdx.x % 4);
  double* out = partials.at(job.problem, job.split, job.first_row + row) + blockIdx.y * kSums;
#pragma unroll
  for (int w = 0; w < kSums; ++w) {
    const Real top = trade(sums[0][w], sums[1][w], odd, 1);
    const Real bottom = trade(sums[2][w], sums[3][w], odd, 1);
    const double sum = trade(top, bottom, upper, 2);
    if (row < job.n_rows) out[w] = first_time ? sum : out[w] + sum;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sums[i][w] = 0;
  }
}

__device__ __forceinline__ Finisher finisher_of(const Formula& formula, const Job& job,
                                                const Rows& x, const int* row_ids) {
  const double gamma =
      formula.gammas ? formula.gammas[job.problem * formula.gamma_stride] : formula.gamma;
  Finisher finish{Real(gamma), Real(formula.coef0), Real(-kLog2e * gamma)};
  finish.degree = formula.degree;
  if constexpr (kUsesTerms) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const Terms terms = static_cast<const Terms*>(x.terms)[row_ids[own_row(i)]];
      const Real scale = kMethod == kSplitHalves ? terms.scale : Real(1);
      finish.row_scale[i] = kKind == kRbf ? -2 * finish.decay_rate * scale : scale;
      finish.row_offset[i] = finish.decay_rate * terms.norm2;
    }
  }
  return finish;
}

// `weights` has the shape (gridDim.y, positions in `columns`, WEIGHTS).
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    kernel_tiles(Rows x, Subset rows, Rows y, Subset columns, Formula formula,
                 const Real* __restrict__ weights, Index weights_stride, Partials partials,
                 Target target) {
  extern __shared__ Stage stages[];
  int* row_ids = reinterpret_cast<int*>(stages + kStages);

  const Job job = job_of_block(rows, columns, partials);
  if (job.n_rows <= 0 || job.n_columns <= 0) return;
  row_ids[threadIdx.x] = rows.row_at(job.row_begin + min(int(threadIdx.x), job.n_rows - 1));
  __syncthreads();

  constexpr int kChunkFeatures = kChunkBytes / sizeof(Real);
  const int chunks = kPacked && STEPS == 0 ? int(y.stride / kChunkBytes) : 1;
  const bool has_rows = threadIdx.x / 32 * kWarpRows < job.n_rows;
  // If the chunks divide the stages, a stage always holds the same chunk of the block's rows.
  const bool rows_stay = kStages % chunks == 0;
  weights += blockIdx.y * weights_stride;

  int next_first = 0, next_chunk = 0, next_stage = 0;
  bool rows_loaded = false;
  const auto start_next_copies = [&] {
    if (next_first < job.n_columns) {
      Stage& stage = stages[next_stage];
      if constexpr (kPacked) {
        if (!rows_loaded) {
          copy_chunk<kRows>(stage.rows, x, next_chunk, [&](int i) { return row_ids[i]; });
        }
        copy_chunk<kColumns>(stage.columns, y, next_chunk,
                             [&](int j) { return column_id(columns, job, next_first + j); });
      }
      if (++next_chunk == chunks) {
        copy_column_values(stage, y, columns, job, weights, next_first);
        next_chunk = 0, next_first += kColumns;
      }
      if (++next_stage == kStages) next_stage = 0, rows_loaded = rows_stay;
    }
    close_copy_group();
  };
#pragma unroll 1
  for (int i = 1; i < kStages; ++i) start_next_copies();

  const Finisher finish = finisher_of(formula, job, x, row_ids);
  Real sums[kLaneRows][kSums] = {};
  int current = kStages - 1;
#pragma unroll 1
  for (int first = 0, done = 1; first < job.n_columns; first += kColumns, ++done) {
    Tile tile = {};
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      wait_for_copies<kStages - 2>();
      // Publishes this stage's copies, and frees the stage that the last step read.
      __syncthreads();
      start_next_copies();
      current = current + 1 == kStages ? 0 : current + 1;
      if constexpr (kPacked) {
        if (has_rows) add_chunk(tile, stages[current], formula.features - chunk * kChunkFeatures);
      }
    }
    if (!has_rows) continue;
    if constexpr (!kPacked) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int id =
            column_id(columns, job, first + lane_column(threadIdx.x % 32, j / 2) + j % 2);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          if (own_row(i) >= job.n_rows) continue;
          tile.at(i, j / 2, j % 2) = unpacked_entry(x, row_ids[own_row(i)], y, id);
        }
      }
    }
    if constexpr (kWeights == 0) {
      store_tile(tile, stages[current], finish, target, job, first);
    } else {
      weigh_tile(tile, stages[current], finish, sums);
      if (first + kColumns >= job.n_columns || done % kTilesPerSum == 0) {
        flush_sums(sums, partials, job, done <= kTilesPerSum);
      }
    }
  }
}

}  // namespace gpusvm
