// One block of the tile kernel: its shape, its share of the work, and its copies to shared memory.
#pragma once

#include "../common/formulas.h"
#include "layout.h"
#include "operands.h"
#include "pairs.h"
#include "warpgroups.h"

namespace gpusvm {

using Real = REAL;
using Stored = STORED;

constexpr int kKind = KIND, kMethod = METHOD, kWeights = WEIGHTS, kStages = STAGES;
constexpr int kThreads = 32 * WARPS, kRows = kWarpRows * WARPS, kColumns = COLUMNS;
// Copy warps come after the others. Without them, every thread takes a share of the copies.
constexpr int kCopyThreads = COPY_WARPS ? 32 * COPY_WARPS : kThreads;
constexpr int kSums = kWeights ? kWeights : 1;
constexpr bool kPacked = kMethod <= kDifferences, kUsesTerms = kMethod < kDifferences;
constexpr bool kHalves = kMethod <= kHighHalves, kScaled = kHalves || kIsPair<Real>;
// Rows that fit in one chunk are copied once, and their tiles are finished a panel at a time.
// For longer rows, the panel is the whole tile.
constexpr bool kOneChunk = STEPS != 0;
constexpr int kPanel = !kOneChunk ? kColumns : BATCHES ? kGroupColumns : 32;
constexpr int kFragments = kPanel / 8;
constexpr bool kSplitWeights = SPLIT_WEIGHTS;
// Warpgroups need sm_90a. If CuPy compiles for another target, single warps take the same tiles.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kBatches = BATCHES;
#else
constexpr int kBatches = 0;
#endif
constexpr int kTileAlignment = BATCHES ? kEightRows : kChunkBytes;

static_assert(WARPS % 2 == 0 && kColumns % kPanel == 0 && kPanel % 8 == 0, "unsupported tiling");
static_assert(!BATCHES || (WARPS % kGroupWarps == 0 && kPanel % kGroupColumns == 0),
              "warpgroups take 4 warps and 64 columns at a time");
static_assert(!COPY_WARPS || (COPY_WARPS == 4 && (WARPS == 8 || WARPS == 12) && BLOCKS == 1),
              "4 copy warps serve one block of 8 or 12 warps");
static_assert(!kIsPair<Real> || (kKind == kRbf && kMethod != kDifferences),
              "unsupported for pairs");
static_assert(!kSplitWeights || kPanel % 16 == 0, "split weights take 16 columns at a time");

// A packed row's squared norm, and the factor that undoes its scaling.
struct RowTerms {
  Real norm2, scale;
};

// The parts of the kernel's formula that depend on the row alone.
struct alignas(2 * sizeof(Real)) RowFactors {
  Real scale, offset;
};

struct alignas(kTileAlignment) Stage {
  char tiles[kPacked ? (kColumns + (kOneChunk ? 0 : kRows)) * kChunkBytes : 128];  // columns first
};

// What a tile needs besides its features: the terms and weights of its columns.
struct alignas(16) ColumnValues {
  Vector<RowTerms, 2> terms[kColumns / 2];
  alignas(16) Real weights[kColumns * kSums];  // laid out as sums.h says
};
// A tile of several chunks takes at least two stages, so only half as many are in flight.
constexpr int kTilesInFlight = kHalves && !kOneChunk ? (kStages + 1) / 2 : kStages;

struct TileJob {
  unsigned problem, split;
  int first_row, n_rows, first_column, n_columns;
  Index row_begin, column_begin;  // positions in the row selections
};

// `Variant.shared_bytes` in backends/cuda/variants.py must equal its size.
struct SharedMemory {
  Stage stages[kStages];
  char only_chunk[kOneChunk ? kRows * kChunkBytes : 128];
  ColumnValues values[kTilesInFlight];
  RowFactors row_factors[kRows];
  int row_ids[kRows];
  TileJob job;                                // kept here, so that it takes no registers
  Barrier filled[kStages], emptied[kStages];  // between copy warps and the others

  __device__ __forceinline__ ColumnValues& values_from(unsigned first_column) {
    return values[first_column / kColumns % kTilesInFlight];
  }
  __device__ __forceinline__ char* rows(int stage) {
    return kOneChunk ? only_chunk : stages[stage].tiles + kColumns * kChunkBytes;
  }
};

__device__ __forceinline__ TileJob job_of_block(const RowSelection& rows,
                                                const RowSelection& columns,
                                                const Partials& partials) {
  const unsigned splits = partials.splits, row_tiles = (rows.size + kRows - 1) / kRows;
  TileJob job;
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
__device__ __forceinline__ unsigned column_id(const RowSelection& columns, const TileJob& job,
                                              int column) {
  const unsigned inside = min(column, job.n_columns - 1);
  return columns.index ? (columns.index + job.column_begin)[inside] : job.column_begin + inside;
}

__device__ __forceinline__ unsigned copy_thread() {
  return COPY_WARPS ? threadIdx.x % kCopyThreads : threadIdx.x;
}

// Shares `count` copies among the threads. In `copy(first)`, do number first + copy_thread().
template <int count, typename Copy>
__device__ __forceinline__ void in_turns(Copy copy) {
#pragma unroll(COPY_WARPS ? 4 : count)
  for (int first = 0; first < count; first += kCopyThreads) {
    if (first + kCopyThreads <= count || first + copy_thread() < count) copy(first);
  }
}

template <int count, typename RowId>
__device__ __forceinline__ void copy_chunk(char* tile, const PackedMatrix& matrix, int chunk,
                                           RowId row_id) {
  if constexpr (COPY_WARPS && count > 64) {  // in pieces, as copy warps have few registers
#pragma unroll 1
    for (int first = 0; first < count; first += 64) {
      copy_chunk<64>(tile + first * kChunkBytes, matrix, chunk,
                     [&](int i) { return row_id(first + i); });
    }
    return;
  }
  const char* from = matrix.data + (chunk * kChunkBytes + copy_thread() % 8 * kUnitBytes);
  const unsigned to = shared_address(tile + copy_offset(copy_thread())), stride = matrix.stride;
  unsigned ids[(count * kUnitsPerChunk + kCopyThreads - 1) / kCopyThreads];
  in_turns<count * kUnitsPerChunk>(
      [&](int first) { ids[first / kCopyThreads] = row_id(first / 8 + copy_thread() / 8); });
  in_turns<count * kUnitsPerChunk>([&](int first) {
    const unsigned long long row = ids[first / kCopyThreads];
    start_copy<kUnitBytes>(to + first / 64 * kEightRows, from + row * stride);
  });
}

__device__ __forceinline__ void copy_terms(ColumnValues& to, const PackedMatrix& y,
                                           const RowSelection& columns, const TileJob& job,
                                           int first_column) {
  in_turns<kColumns>([&](int first) {
    const unsigned j = first + copy_thread(), id = column_id(columns, job, first_column + j);
    start_copy<sizeof(RowTerms)>(shared_address(to.terms) + j * sizeof(RowTerms),
                                 static_cast<const RowTerms*>(y.terms) + id);
  });
}

__device__ __forceinline__ int own_row(int i) {
  return threadIdx.x / 32 * kWarpRows + lane_row(threadIdx.x % 32, i);
}

}  // namespace gpusvm
