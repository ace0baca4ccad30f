// One row's kernel values against a whole list. The list takes the lanes, as a single row would
// leave them empty.
#pragma once

#include "cpu/tiles/tile.h"

namespace gpusvm {

// The dot products of `row` with P panels that lie `stride` apart. Several hide the additions'
// latency.
template <int P, typename T>
GPUSVM_INLINE void single_row_products(const T* lines, Index stride, const T* row, Index depth,
                                       T* out) {
  for (Index begin = 0; begin == 0 || begin < depth; begin += kRun<T>) {
    Vec<T> sums[P * kVectors];
#pragma GCC unroll 9
    for (int i = 0; i < P * kVectors; ++i) sums[i] = Vec<T>(0);
    for (Index k = begin, end = std::min(begin + kRun<T>, depth); k < end;
         ++k, lines += kWidth<T>) {
      const Vec<T> value(row[k]);
#pragma GCC unroll 9
      for (int i = 0; i < P * kVectors; ++i) {
        const T* lanes = lines + i / kVectors * stride + i % kVectors * kLanes<T>;
        sums[i] = xsimd::fma(load(lanes), value, sums[i]);
      }
    }
#pragma GCC unroll 9
    for (int i = 0; i < P * kVectors; ++i) store_run(sums[i], begin == 0, out + i * kLanes<T>);
  }
}

// out = K(stored row `id`, the rows of `count` panels from `first` on), for narrow rows.
template <typename T>
void kernel_row(const Formula& formula, const PanelSet<T>& panels, Index first, Index count,
                const ConvertedRows<T>& rows, Index id, T* out) {
  constexpr int W = kWidth<T>;
  const Index d = rows.n_features, stride = (d + 1) * W;
  const T* lines = panels.packed(first).values;
  Index p = 0;
  if (rows.is_product()) {
    const T* row = rows.values + id * d;
    for (; p + 3 <= count; p += 3)
      single_row_products<3>(lines + p * stride, stride, row, d, out + p * W);
    for (; p < count; ++p) single_row_products<1>(lines + p * stride, stride, row, d, out + p * W);
  }
  for (; p < count; ++p) start_tile(panels.packed(first + p), rows, {nullptr, id, 1}, out + p * W);
  const auto norms = [&](T factor) __attribute__((always_inline)) {
    return [=, own = Vec<T>(rows.norms[id] * factor)](Index r, int v)
               __attribute__((always_inline)) {
                 // The product is rounded before the sum, as in a tile.
                 const Vec<T> lanes = load(lines + r * stride + d * W + v * kLanes<T>);
                 return xsimd::fma(lanes, Vec<T>(factor), Vec<T>(0)) + own;
               };
  };
  finish_lines(formula, rows, count, norms, out);
}

}  // namespace gpusvm
