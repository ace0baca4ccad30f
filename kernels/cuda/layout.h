// Where a tile lies in shared memory and which piece each lane touches.
//
// Plain integer functions, so that a host program can check them for bank conflicts.
#pragma once

#include "../common/formulas.h"

namespace gpusvm {

// A warp takes 32 rows: two tensor-core fragments of 16 rows by 8 columns. Lane (g, q), with
// g = lane / 4, holds rows g, g + 8, g + 16, g + 24, and columns 2q and 2q + 1 of every 8.
constexpr int kWarpRows = 32, kLaneRows = 4;

// A tile row is 128 bytes, as wide as the banks. Permuting its eight 16-byte units by the row's
// number sends the same unit of eight neighbouring rows to eight different groups of banks.
GPUSVM_INLINE int unit_offset(int row, int unit) { return row * 128 + (unit ^ (row & 7)) * 16; }

// Eight neighbouring threads copy one row.
GPUSVM_INLINE int copy_offset(int copy) { return unit_offset(copy / 8, copy % 8); }

// ldmatrix of 16 rows by the 16 halves that start at `unit`.
GPUSVM_INLINE int half_rows_offset(int lane, int first_row, int unit) {
  return unit_offset(first_row + lane % 16, unit + lane / 16);
}

// ldmatrix of 8 columns by the 16 high halves that start at `unit`, and then their low halves.
GPUSVM_INLINE int half_columns_offset(int lane, int first_column, int unit) {
  return unit_offset(first_column + lane % 8, unit + lane / 8 % 2 + lane / 16 * 4);
}

// Two doubles of one of 8 rows or columns. Both sides pair the features in the same way.
GPUSVM_INLINE int double_offset(int lane, int first_row, int step) {
  return unit_offset(first_row + lane / 4, lane % 4 * 2 + step);
}

// Without tensor cores, a lane reads its own rows and columns.
GPUSVM_INLINE int lane_row(int lane, int i) { return lane / 4 + 8 * i; }
GPUSVM_INLINE int lane_column(int lane, int fragment) { return 8 * fragment + lane % 4 * 2; }

}  // namespace gpusvm
