// Where a tile lies in shared memory and which piece each lane touches.
//
// Plain integer functions, so that a host program can check them for bank conflicts.
#pragma once

#include "../common/formulas.h"

namespace gpusvm {

// A warp takes 32 rows: two tensor-core fragments of 16 rows by 8 columns. Lane (g, q), with
// g = lane / 4, holds rows g, g + 8, g + 16, g + 24, and columns 2q and 2q + 1 of every 8.
constexpr int kWarpRows = 32, kLaneRows = 4;

GPUSVM_INLINE int lane_row(unsigned lane, int i) { return 8 * i + lane / 4; }
GPUSVM_INLINE int lane_column(unsigned lane, int fragment) { return 8 * fragment + lane % 4 * 2; }

// A tile row is 128 bytes, as wide as the banks. Swizzling its eight 16-byte units by the row's
// number sends the same unit of eight neighbouring rows to eight different groups of banks.
// The pattern repeats every eight rows, so a lane needs one address for all of its fragments.
constexpr int kEightRows = 8 * 128;

GPUSVM_INLINE int unit_offset(unsigned row, unsigned unit) {
  return row * 128 + (unit ^ row % 8) * 16;
}

// Eight neighbouring threads copy one row.
GPUSVM_INLINE int copy_offset(unsigned thread) { return unit_offset(thread / 8, thread % 8); }

// ldmatrix of 16 rows by the 16 halves that start at `unit`.
GPUSVM_INLINE int half_rows_offset(unsigned lane, int unit) {
  return unit_offset(lane % 16, unit + lane / 16);
}

// ldmatrix of 8 columns by the 16 high halves that start at `unit`, and then their low halves.
GPUSVM_INLINE int half_columns_offset(unsigned lane, int unit) {
  return unit_offset(lane % 8, unit + lane / 8 % 2 + lane / 16 * 4);
}

// Transposed ldmatrix of 16 columns' high halves of 8 weights, and then of their low halves,
// which lie a whole tile's `columns` later.
GPUSVM_INLINE int half_weights_offset(unsigned lane, int columns) {
  return (lane / 16 * columns + lane % 16) * 16;
}

// A lane's double k, of four, in one of 8 rows or columns. Rows and columns use the same order.
GPUSVM_INLINE int double_offset(unsigned lane, int k) {
  return unit_offset(lane / 4, k + lane / 2 % 2 * 4) + lane % 2 * 8;
}

// Without tensor cores, a lane reads its own row of every 8, and its column e.
GPUSVM_INLINE int plain_row_offset(unsigned lane, int unit) {
  return unit_offset(lane_row(lane, 0), unit);
}
GPUSVM_INLINE int plain_column_offset(unsigned lane, int e, int unit) {
  return unit_offset(lane_column(lane, 0) + e, unit);
}

}  // namespace gpusvm
