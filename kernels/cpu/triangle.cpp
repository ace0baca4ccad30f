// The product of a symmetric matrix, stored as the panels of its lower triangle, with a few
// vectors. Memory bounds it, so each entry is read once and serves both of its places.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "cpu/simd.h"

namespace nb = nanobind;

namespace gpusvm {
namespace {

template <typename T>
using Panel = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Sums = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

constexpr int kRows = 8;

// Adds Rows rows of a panel, which start at matrix entry (row, column), to one vector's product.
// The diagonal tile is stored whole, so its rows have no mirror image.
template <int Rows, typename T>
GPUSVM_INLINE void add_rows(const T* entries, Index width, Index row, Index column, const T* vector,
                            T* sums) {
  Vec<T> dots[Rows];
  T mirrored[Rows];
  for (int i = 0; i < Rows; ++i) {
    dots[i] = Vec<T>(0);
    mirrored[i] = row + i < column + width ? T(0) : vector[row + i];
  }
  Index j = 0;
  for (; j + kLanes<T> <= width; j += kLanes<T>) {
    const Vec<T> factors = load(vector + column + j);
    Vec<T> across(0);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> values = load(entries + i * width + j);
      dots[i] = xsimd::fma(values, factors, dots[i]);
      across = xsimd::fma(values, Vec<T>(mirrored[i]), across);
    }
    (across + load(sums + column + j)).store_unaligned(sums + column + j);
  }
  for (int i = 0; i < Rows; ++i) {
    T dot = xsimd::reduce_add(dots[i]);
    for (Index rest = j; rest < width; ++rest) {
      dot += entries[i * width + rest] * vector[column + rest];
      sums[column + rest] += entries[i * width + rest] * mirrored[i];
    }
    sums[row + i] += dot;
  }
}

// `vectors` is (count, n), and `sums` is (parts, count, n) and zero. Each part takes a fixed share
// of every panel's rows, so the total over the parts does not depend on the threads.
template <typename T>
void product(const std::vector<Panel<T>>& panels, Panel<T> vectors, Sums<T> sums) {
  const Index parts = sums.shape(0), count = vectors.shape(0), n = vectors.shape(1);
  run_released([&](Job& job) {
    job.parallel_for(parts, max_threads(), [&](Index part, int) {
      T* own = sums.data() + part * count * n;
      for (const Panel<T>& panel : panels) {
        const Index height = panel.shape(0), width = panel.shape(1), column = n - height;
        const Index share = round_up(ceil_div(height, parts), kRows);
        const Index stop = std::min(height, (part + 1) * share);
        for (Index i = part * share; i < stop;) {
          const T* entries = panel.data() + i * width;
          const bool full = i + kRows <= stop;
          for (Index at = 0; at < count * n; at += n) {
            if (full) {
              add_rows<kRows>(entries, width, column + i, column, vectors.data() + at, own + at);
            } else {
              add_rows<1>(entries, width, column + i, column, vectors.data() + at, own + at);
            }
          }
          i += full ? kRows : 1;
        }
        if (job.stopped()) return;
      }
    });
  });
}

}  // namespace
}  // namespace gpusvm

NB_MODULE(MODULE_NAME, module) {
  using namespace nb::literals;
  module.def("product", &gpusvm::product<float>, "panels"_a.noconvert(), "vectors"_a.noconvert(),
             "sums"_a.noconvert());
  module.def("product", &gpusvm::product<double>, "panels"_a.noconvert(), "vectors"_a.noconvert(),
             "sums"_a.noconvert());
}
