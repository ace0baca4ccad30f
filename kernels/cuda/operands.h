// What the tile kernel reads. backends/cuda/operands.py builds the same structs, field by field.
#pragma once

#include "instructions.h"

namespace gpusvm {

// How a tile's products or distances are found; as `Method` in operands.py.
enum Method { kSplitHalves, kHighHalves, kDoubleMma, kProducts, kDifferences, kSparse, kLookup };

// A packed row is a whole number of chunks, padded with zeros. A chunk holds 32 floats, 16 doubles
// or pairs, or the high halves of 32 features and then their low halves. With high halves alone it
// holds 64 features, and every second run of 16 takes the place of the low halves.
constexpr int kChunkBytes = 128, kUnitBytes = 16, kUnitsPerChunk = kChunkBytes / kUnitBytes;

// Before they are split in halves, entries of K are multiplied by 2^kEntryBits. The weights of a
// column are scaled by a power of two that brings the largest into the same range.
constexpr int kEntryBits = 14;

__device__ __forceinline__ double weight_scale(double largest) {
  const int exponent = largest > 0 ? (__double2hiint(largest) >> 20) - 1023 : 0;
  return __hiloint2double((1023 + kEntryBits - exponent) << 20, 0);
}

// The rows of a matrix: packed, CSR, or those of a stored kernel matrix.
struct PackedMatrix {
  const char* data;
  Index stride;       // bytes from one row to the next
  Index is_double;    // stored kernel matrix only
  const void* terms;  // packed only: a `RowTerms` for each row
  const Index* indptr;
  const int* indices;
};

// The rows that each problem of a batch takes from a matrix.
struct RowSelection {
  Index size;          // the largest count
  const Index* count;  // per problem; `size` if null
  Index count_stride;  // also that of `begin`
  const Index* begin;  // per problem: its first position; problem * `stride` if null
  Index stride;
  const int* index;  // the row at each position; the position itself if null

  __device__ int count_of(Index problem) const {
    return int(count ? count[problem * count_stride] : size);
  }
  __device__ Index begin_of(Index problem) const {
    return begin ? begin[problem * count_stride] : problem * stride;
  }
  __device__ int row_at(Index position) const { return index ? index[position] : int(position); }
};

// A problem's columns are cut into slabs, one to a block. Slab s of problem p leaves its sums at
// data[((p * splits + s) * rows + row) * width + weight], unless it has no columns.
struct Partials {
  double* data;
  Index splits, slab, rows, width;

  __device__ double* at(Index problem, Index split, Index row) const {
    return data + ((problem * splits + split) * rows + row) * width;
  }
  __device__ double total(Index problem, int columns, Index row, Index weight) const {
    double sum = 0;
    const double* part = at(problem, 0, row) + weight;
#pragma unroll 4
    for (int first = 0; first < columns; first += int(slab), part += rows * width) sum += *part;
    return sum;
  }
};

// Entry (problem, row, column) of a result lies at
// data[problem * problem_stride + (scatter ? scatter[row] : row) * row_stride + column].
struct Target {
  void* data;
  Index problem_stride, row_stride;
  const int* scatter;

  __device__ Index offset(Index problem, Index row) const {
    return problem * problem_stride + (scatter ? scatter[row] : row) * row_stride;
  }
};

}  // namespace gpusvm
