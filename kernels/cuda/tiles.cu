// Computes K(x, y) tile by tile, and either stores it or multiplies it into weights V. Each problem
// of a batch selects its own rows of x and of y; the rows of y are K's columns.
//
// Terms:     a block takes one run of rows and a slab of columns, a tile of COLUMNS at a time. It
//            reads a tile's features in chunks of 128 bytes a row, through a ring of STAGES
//            buffers in shared memory. A panel is the part of a tile that is in registers at once.
// Launch:    one block per (problem, run of rows, slab), the slab varying fastest so that
//            neighbouring blocks share their rows in L2; blockIdx.y picks WEIGHTS columns of V.
//            Warps split the rows, so none needs another's sums.
// Order:     fixed by the shapes, without atomics.
//
// Macros:    KIND and METHOD; DEGREE, or 0 to read it from `formula`;
//            REAL, the type computed in: float, double or Pair;
//            WEIGHTS, or 0 to store K as STORED;
//            STEPS, the 16-feature steps in a row of halves that is one chunk long, or 0;
//            SPLIT_WEIGHTS, for RBF on halves whose weights are split too;
//            and the fields of `Tiling` in backends/cuda/tuning.py, in capitals.
#include "products.h"
#include "sums.h"
#include "tile_job.h"

namespace gpusvm {

constexpr bool kIsDistance = kKind == kRbf || kKind == kLaplacian || kKind == kChi2;
constexpr bool kFusedExponent = FUSED_EXPONENT && kKind == kRbf && kHalves;

constexpr int kChunkSteps = kMethod == kHighHalves ? 4 : 2;
using ChunkHalves = RowHalves<kOneChunk ? STEPS : kChunkSteps, kMethod != kHighHalves>;

template <typename T>
struct MathOf : DeviceMath {};
template <>
struct MathOf<Pair> : PairMath {};

struct TileFormula {
  const double* gammas;  // per problem; `gamma` if null
  Index gamma_stride;
  double gamma, coef0;
  Index degree, features;
};

// Turns dot products or distances into kernel entries. A template, so that only the branches in use
// have to suit the type.
template <typename T>
struct Finisher {
  using Math = MathOf<T>;

  T gamma, coef0, decay_rate;
  int degree;

  __device__ __forceinline__ Finisher(const TileFormula& formula, Index problem) {
    const double own =
        formula.gammas ? formula.gammas[problem * formula.gamma_stride] : formula.gamma;
    gamma = own, coef0 = formula.coef0, decay_rate = -kLog2e * own, degree = formula.degree;
  }

  __device__ __forceinline__ RowFactors factors(T norm2, T row_scale) const {
    if constexpr (kFusedExponent) {
      const T scale = row_scale ? row_scale : 1;  // a row packed as zeros has no scale
      return {-2 * decay_rate * scale, norm2 / (-2 * scale)};
    }
    const T scale = kScaled ? row_scale : T(1);
    const T offset = fma(decay_rate, norm2, T(kSplitWeights ? kEntryBits : 0));
    return {kKind == kRbf ? -2 * decay_rate * scale : scale, offset};
  }

  __device__ __forceinline__ T operator()(T sum, RowFactors row, RowTerms column) const {
    if constexpr (kMethod == kLookup) {
      return sum;
    } else if constexpr (kIsDistance && !kUsesTerms) {
      return decay<Math>(sum, decay_rate);
    } else if constexpr (kFusedExponent) {
      // 2 gamma (x.y - |x|^2 / 2) - gamma |y|^2. Where rounding makes it positive, minus its
      // magnitude errs no more than it does, and costs no instruction.
      const T offset = fma(decay_rate, column.norm2, T(kSplitWeights ? kEntryBits : 0));
      const T exponent = fma(fma(sum, column.scale, row.offset), row.scale, offset);
      return Math::exp2(kSplitWeights ? exponent : minus_magnitude(exponent));
    } else {
      const T scale = kScaled ? row.scale * column.scale : row.scale;
      if constexpr (kKind == kRbf) {
        const T offset = fma(decay_rate, column.norm2, row.offset);
        return kSplitWeights ? Math::exp2(fma(sum, scale, offset))
                             : expanded_rbf<Math>(sum, scale, offset);
      }
      const T dot = kScaled ? sum * scale : sum;
      if constexpr (kKind == kPoly) return polynomial(dot, gamma, coef0, DEGREE ? DEGREE : degree);
      if constexpr (kKind == kSigmoid) return sigmoid<Math>(dot, gamma, coef0);
      return dot;
    }
  }
};

template <int pending>
__device__ __forceinline__ void await_copies() {
  wait_for_copies<pending>();
  if constexpr (kBatches > 0) publish_copies();
}

// Adds one chunk of features to the tile. A template, so that only one branch is compiled.
template <typename AnyAccumulators>
__device__ __forceinline__ void add_chunk(AnyAccumulators& tile, const char* rows,
                                          const char* columns, int columns_left,
                                          int features_left) {
  const int lane = threadIdx.x % 32;
  if constexpr (kBatches > 0) {
    ChunkHalves(rows, lane).multiply_in_group<false, kBatches>(tile, columns);
  } else if constexpr (kHalves) {
    ChunkHalves(rows, lane).multiply<false>(tile, columns, lane, columns_left);
  } else if constexpr (kMethod == kDoubleMma) {
    add_double_mma(tile, rows, columns, lane);
  } else if constexpr (kPacked) {
    constexpr int kPerUnit = kUnitBytes / sizeof(Real);
    const int units = min((features_left + kPerUnit - 1) / kPerUnit, kUnitsPerChunk);
    add_plain<kMethod == kDifferences, kKind>(tile, rows, columns, lane, units);
  }
}

// Calls `use(tile, column)` for each panel of a tile, with the panel's first column.
template <typename AnyAccumulators, typename Use>
__device__ __forceinline__ void for_each_panel(AnyAccumulators& tile, const char* rows,
                                               const char* columns, int n_columns, Use use) {
  if constexpr (kOneChunk && kBatches == 4) {
    // The next panel's products run during this panel's exponentials.
    const ChunkHalves halves(rows, threadIdx.x % 32);
    const unsigned address = group_address(columns);
    AnyAccumulators panels[2];
#pragma unroll
    for (int next = 0; next <= kColumns; next += kPanel) {
      auto &started = panels[next / kPanel % 2], &done = panels[1 - next / kPanel % 2];
      for (int m = 0; m < 2 && next < kColumns; ++m) {
        halves.start_batch(started.fragment[m], m, address + next * kChunkBytes);
      }
      if (next == 0) continue;
      for (auto& sums : done.fragment) {
        next < kColumns ? wait_for_batches<2>(sums) : wait_for_batches<0>(sums);
      }
      // The branch also stops the assembler from moving the exponentials past the next wait.
      if (next - kPanel < n_columns) use(done, next - kPanel);
    }
  } else if constexpr (kOneChunk) {
    const ChunkHalves halves(rows, threadIdx.x % 32);
#pragma unroll 1
    for (int column = 0; column < n_columns; column += kPanel) {
      const char* panel = columns + column * kChunkBytes;
      if constexpr (kBatches > 0) {
        halves.template multiply_in_group<true, kBatches>(tile, panel);
      } else {
        halves.template multiply<true>(tile, panel, threadIdx.x % 32, kPanel);
      }
      use(tile, column);
    }
  } else {
    use(tile, 0);
  }
}

// For CSR rows or a stored matrix. That is symmetric, so read (j, i): lanes then read neighbours.
__device__ __forceinline__ Real unpacked_entry(const PackedMatrix& x, int i, const PackedMatrix& y,
                                               int j) {
  if constexpr (kMethod == kSparse) return merge_rows<kIsDistance, kKind, Real>(x, i, y, j);
  const char* row = y.data + j * y.stride;
  const bool is_double = sizeof(Real) == 8 && y.is_double;  // floats serve only a float matrix
  return is_double ? Real(reinterpret_cast<const double*>(row)[i])
                   : Real(reinterpret_cast<const float*>(row)[i]);
}

__device__ __forceinline__ void fetch_tile(Accumulators& tile, const PackedMatrix& x,
                                           const int* row_ids, const PackedMatrix& y,
                                           const RowSelection& columns, const TileJob& job,
                                           int first) {
#pragma unroll
  for (int j = 0; j < 2 * kFragments; ++j) {
    const int id = column_id(columns, job, first + lane_column(threadIdx.x % 32, j / 2) + j % 2);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (own_row(i) >= job.n_rows) continue;
      tile.at(i, j / 2, j % 2) = unpacked_entry(x, row_ids[own_row(i)], y, id);
    }
  }
}

// Turns the panel's sums into entries of K, and calls `use(n)` once fragment n holds its own.
template <typename Use>
__device__ __forceinline__ void finish_panel(Accumulators& tile, const RowFactors* row_factors,
                                             const Vector<RowTerms, 2>* terms,
                                             const Finisher<Real>& finish, Use use) {
  RowFactors rows[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) rows[i] = row_factors[own_row(i)];
#pragma unroll
  for (int n = 0; n < kFragments; ++n) {
    const Vector<RowTerms, 2> pair = terms[4 * n];
#pragma unroll
    for (int k = 0; k < 2 * kLaneRows; ++k) {
      const int e = k / kLaneRows, i = k % kLaneRows;
      tile.at(i, n, e) = finish(tile.at(i, n, e), rows[i], pair.at[e]);
    }
    use(n);
  }
}

__device__ __forceinline__ void store_tile(Accumulators& tile, const Target& target,
                                           const TileJob& job, int first) {
  const int column = first + lane_column(threadIdx.x % 32, 0), left = job.n_columns - column;
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    if (own_row(i) >= job.n_rows) continue;
    Stored* row = static_cast<Stored*>(target.data) + job.first_column + column +
                  target.offset(job.problem, job.first_row + own_row(i));
    if (left >= kPanel - 6 && reinterpret_cast<Index>(row) % (2 * sizeof(Stored)) == 0) {
#pragma unroll
      for (int n = 0; n < kFragments; ++n) {
        reinterpret_cast<Vector<Stored, 2>*>(row)[4 * n] = {Stored(tile.at(i, n, 0)),
                                                            Stored(tile.at(i, n, 1))};
      }
    } else {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        if (j / 2 * 8 + j % 2 < left) row[j / 2 * 8 + j % 2] = Stored(tile.at(i, j / 2, j % 2));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads + 32 * COPY_WARPS, BLOCKS)
    kernel_tiles(PackedMatrix x, RowSelection rows, PackedMatrix y, RowSelection columns,
                 TileFormula formula, PackedWeights weights, Partials partials, Target target) {
  extern __shared__ SharedMemory dynamic_memory[];
  SharedMemory& shared = dynamic_memory[0];

  const TileJob found = job_of_block(rows, columns, partials);
  if (found.n_rows <= 0 || found.n_columns <= 0) return;
  const int row_id = rows.row_at(found.row_begin + min(int(threadIdx.x), found.n_rows - 1));
  const bool only_copies = COPY_WARPS && threadIdx.x >= kThreads;
  if (!only_copies) shared.row_ids[threadIdx.x] = row_id;
  if (threadIdx.x == 0) shared.job = found;
  if (COPY_WARPS && threadIdx.x < kStages) {
    shared.filled[threadIdx.x].expect(kCopyThreads);
    shared.emptied[threadIdx.x].expect(WARPS);
  }
  __syncthreads();
  const TileJob& job = shared.job;

  const int chunks = kPacked && !kOneChunk ? int(y.stride / kChunkBytes) : 1;
  const auto copy_rows = [&](int stage, int chunk) {
    copy_chunk<kRows>(shared.rows(stage), x, chunk, [&](int i) { return shared.row_ids[i]; });
  };
  // The first column, the chunk and the stage of the next copies.
  int next_first = 0, next_chunk = 0, next_stage = 0;
  // If the chunks divide the stages, a stage always holds the same chunk of the block's rows.
  const bool rows_stay = chunks == 1 || chunks == kStages || 2 * chunks == kStages;
  bool rows_loaded = false;
  const auto start_next_copies = [&] {
    if (next_first < job.n_columns) {
      if constexpr (kPacked) {
        if (!kOneChunk && !rows_loaded) copy_rows(next_stage, next_chunk);
        copy_chunk<kColumns>(shared.stages[next_stage].tiles, y, next_chunk,
                             [&](int j) { return column_id(columns, job, next_first + j); });
      }
      if (++next_chunk == chunks) {
        ColumnValues& values = shared.values_from(next_first);
        if constexpr (kUsesTerms) copy_terms(values, y, columns, job, next_first);
        if constexpr (kWeights > 0) WeightedSums::copy(values, weights, job, next_first);
        next_chunk = 0, next_first += kColumns;
      }
      if (++next_stage == kStages) next_stage = 0, rows_loaded = rows_stay;
    }
    close_copy_group();
  };
  if constexpr (COPY_WARPS) {
    // The block starts with 168 or 128 registers a thread. Copy warps hand most of theirs over.
    if (only_copies) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPS == 8 ? 40 : 32));
      if constexpr (kOneChunk) copy_rows(0, 0);
      for (unsigned step = 0; next_first < job.n_columns; ++step) {
        shared.emptied[step % kStages].wait_for_end_of(step / kStages - 1);
        start_next_copies();
        shared.filled[step % kStages].arrive_after_copies();
      }
      return wait_for_copies<0>();
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPS == 8 ? 232 : 160));
    // Warpgroups that start apart stay apart, so one multiplies while another exponentiates.
    __nanosleep(threadIdx.x / 128 * 800);
  } else {
    if constexpr (kOneChunk) copy_rows(0, 0);
#pragma unroll 1
    for (int i = 1; i < kStages; ++i) start_next_copies();
  }

  const Finisher<Real> finish(formula, job.problem);
  if constexpr (kUsesTerms) {
    const RowTerms terms = static_cast<const RowTerms*>(x.terms)[row_id];
    shared.row_factors[threadIdx.x] = finish.factors(terms.norm2, terms.scale);
  }
  const int warp_row = threadIdx.x / 32 * kWarpRows;
  // The warps of a group multiply together or not at all.
  const int leading_row = kBatches ? warp_row & -(kGroupWarps * kWarpRows) : warp_row;
  // Warps w and w + 4 share a tensor core. Where there are stages enough, w starts its copies
  // before its products and w + 4 after them, so that one of the two is always multiplying.
  const bool copies_first = WARPS <= 4 || kStages < 3 || COPY_WARPS || threadIdx.x < 4 * 32;
  if (!copies_first) await_copies<(kStages < 3 ? 0 : kStages - 2)>();
  WeightedSums sums;
  int current = kStages - 1;
  unsigned step = 0;
#pragma unroll 1
  for (int first = 0; first < job.n_columns; first += kColumns) {
    Accumulators tile = {};
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      // Frees the stage that was read last, and waits until the next holds this chunk.
      if constexpr (COPY_WARPS) {
        __syncwarp();
        if (step > 0 && threadIdx.x % 32 == 0) shared.emptied[current].arrive();
        shared.filled[step % kStages].wait_for_end_of(step / kStages);
        ++step;
        if constexpr (kBatches > 0) publish_copies();
      } else if constexpr (kStages == 1) {
        __syncthreads();
        start_next_copies();
        await_copies<0>();
        __syncthreads();
      } else {
        if (copies_first) await_copies<kStages - 2>();
        __syncthreads();
        if (copies_first) start_next_copies();
      }
      current = current + 1 == kStages ? 0 : current + 1;
      if (!kOneChunk && leading_row < job.n_rows) {
        add_chunk(tile, shared.rows(current) + warp_row * kChunkBytes, shared.stages[current].tiles,
                  job.n_columns - first, formula.features - chunk * (kChunkBytes / sizeof(Real)));
      }
      if (copies_first) continue;
      // The wait comes first, as its fence could otherwise stall on the new copies.
      await_copies<(kStages < 3 ? 0 : kStages - 3)>();
      start_next_copies();
    }
    if (leading_row >= job.n_rows) continue;
    if constexpr (!kPacked) fetch_tile(tile, x, shared.row_ids, y, columns, job, first);

    const ColumnValues& values = shared.values_from(first);
    const auto use_panel = [&](Accumulators& panel, int column) {
      const auto* terms = values.terms + column / 2 + threadIdx.x % 4;
      finish_panel(panel, shared.row_factors, terms, finish, [&](int n) {
        if constexpr (kWeights > 0) sums.take(panel, n, values, column);
      });
      if constexpr (kWeights == 0) store_tile(panel, target, job, first + column);
    };
    const int left = job.n_columns - first, done = first / kColumns + 1;
    for_each_panel(tile, shared.rows(current) + warp_row * kChunkBytes,
                   shared.stages[current].tiles, min(left, kColumns), use_panel);
    if (kWeights > 0 && (left <= kColumns || done % WeightedSums::kTiles == 0)) {
      sums.flush(partials, job, done <= WeightedSums::kTiles);
    }
  }
}

}  // namespace gpusvm
