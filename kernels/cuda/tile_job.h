// One block of the tile kernel: its shape, its share of the work, and its copies to shared memory.
#pragma once

#include "../common/formulas.h"
#include "layout.h"
#include "operands.h"

namespace gpusvm {

using Real = REAL;
using Stored = STORED;

constexpr int kKind = KIND, kMethod = METHOD, kWeights = WEIGHTS, kStages = STAGES;
constexpr int kThreads = 32 * WARPS, kRows = kWarpRows * WARPS, kColumns = COLUMNS;
constexpr int kSums = kWeights ? kWeights : 1;
constexpr bool kPacked = kMethod <= kDifferences, kUsesTerms = kMethod < kDifferences;
// Rows of one chunk are copied once, and finish a panel of columns before they start the next.
constexpr bool kOneChunk = STEPS != 0;
constexpr int kPanel = kOneChunk ? 32 : kColumns, kFragments = kPanel / 8;

static_assert(WARPS % 2 == 0 && kColumns % kPanel == 0 && kPanel % 8 == 0, "unsupported tiling");

struct Terms {
  Real norm2, scale;
};

// A row's share of the formula: a factor for its dot products, and an offset for its exponents.
struct alignas(2 * sizeof(Real)) RowFactors {
  Real scale, offset;
};

struct alignas(128) Stage {
  char tiles[kPacked ? (kColumns + (kOneChunk ? 0 : kRows)) * kChunkBytes : 128];  // columns first
  // By pairs of columns. WEIGHTS is 1, or 2 past a multiple of 4: pairs then differ in their banks.
  Vector<Terms, 2> terms[kColumns / 2];
  Vector<Real, 2 * kSums> weights[kColumns / 2];
};

struct Job {
  unsigned problem, split;
  int first_row, n_rows, first_column, n_columns;
  Index row_begin, column_begin;  // positions in the subsets
};

// `Variant.shared_bytes` in backends/cuda/tiles.py finds its size.
struct Shared {
  Stage stages[kStages];
  char only_chunk[kOneChunk ? kRows * kChunkBytes : 128];
  RowFactors row_factors[kRows];
  int row_ids[kRows];
  Job job;  // here, it takes no registers from the tile

  __device__ __forceinline__ char* rows(int stage) {
    return kOneChunk ? only_chunk : stages[stage].tiles + kColumns * kChunkBytes;
  }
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
__device__ __forceinline__ unsigned column_id(const Subset& columns, const Job& job, int column) {
  const unsigned inside = min(column, job.n_columns - 1);
  return columns.index ? (columns.index + job.column_begin)[inside] : job.column_begin + inside;
}

// Calls `copy(first)` for each of the turns that the block needs for `count` copies, of which
// this thread's is number first + threadIdx.x.
template <int count, typename Copy>
__device__ __forceinline__ void in_turns(Copy copy) {
#pragma unroll
  for (int first = 0; first < count; first += kThreads) {
    if (first + kThreads <= count || first + threadIdx.x < count) copy(first);
  }
}

template <int count, typename RowId>
__device__ __forceinline__ void copy_chunk(char* tile, const Rows& matrix, int chunk,
                                           RowId row_id) {
  const char* from = matrix.data + (chunk * kChunkBytes + threadIdx.x % 8 * kUnitBytes);
  const unsigned to = shared_address(tile + copy_offset(threadIdx.x)), stride = matrix.stride;
  unsigned ids[(count * kUnitsPerChunk + kThreads - 1) / kThreads];
  in_turns<count * kUnitsPerChunk>(
      [&](int first) { ids[first / kThreads] = row_id(first / 8 + threadIdx.x / 8); });
  in_turns<count * kUnitsPerChunk>([&](int first) {
    const unsigned long long row = ids[first / kThreads];
    start_copy<kUnitBytes>(to + first / 64 * kEightRows, from + row * stride);
  });
}

__device__ __forceinline__ void copy_column_values(Stage& stage, const Rows& y,
                                                   const Subset& columns, const Job& job,
                                                   const Real* weights, int first_column) {
  if constexpr (kUsesTerms) {
    in_turns<kColumns>([&](int first) {
      const unsigned j = first + threadIdx.x, id = column_id(columns, job, first_column + j);
      start_copy<sizeof(Terms)>(shared_address(stage.terms) + j * sizeof(Terms),
                                static_cast<const Terms*>(y.terms) + id);
    });
  }
  if constexpr (kWeights > 0) {
    using Some = Vector<Real, kWeights % 2 ? 1 : 2>;
    constexpr int kPerColumn = kWeights % 2 ? kWeights : kWeights / 2;
    const Some* from =
        reinterpret_cast<const Some*>(weights) + (job.column_begin + first_column) * kPerColumn;
    const unsigned wanted = min(job.n_columns - first_column, kColumns) * kPerColumn;
    in_turns<kColumns * kPerColumn>([&](int first) {
      const unsigned w = first + threadIdx.x;
      start_copy<sizeof(Some)>(shared_address(stage.weights) + w * sizeof(Some),
                               from + min(w, wanted - 1), w < wanted);
    });
  }
}

}  // namespace gpusvm
