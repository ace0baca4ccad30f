// NumPy's arrays, as the bindings of the kernel primitives take them.
#pragma once

#include <nanobind/ndarray.h>

#include "cpu/core/rows.h"

namespace nb = nanobind;

namespace gpusvm {

template <typename T, int dimensions>
using Array = nb::ndarray<T, nb::ndim<dimensions>, nb::c_contig, nb::device::cpu>;
using Reals = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;

inline void require(bool holds, const char* message) {
  if (!holds) throw nb::value_error(message);
}

template <typename A>
bool is_double(const A& array) {
  const bool wide = array.dtype() == nb::dtype<double>();
  require(wide || array.dtype() == nb::dtype<float>(), "expected float32 or float64 values");
  return wide;
}

// A BorrowedMatrix that keeps its arrays alive.
struct HeldMatrix : BorrowedMatrix {
  explicit HeldMatrix(Reals dense) : values_(dense) {
    require(dense.ndim() == 2, "expected a two-dimensional array");
    *static_cast<BorrowedMatrix*>(this) = {
        dense.data(), gpusvm::is_double(dense), nullptr,
        nullptr,      Index(dense.shape(0)),    Index(dense.shape(1))};
  }
  HeldMatrix(Reals data, Array<const std::int32_t, 1> indices, Array<const Index, 1> starts,
             Index n_features)
      : values_(data), indices_(indices), starts_(starts) {
    *static_cast<BorrowedMatrix*>(this) = {data.data(),   gpusvm::is_double(data),  indices.data(),
                                           starts.data(), Index(starts.size()) - 1, n_features};
  }

 private:
  Reals values_;
  Array<const std::int32_t, 1> indices_;
  Array<const Index, 1> starts_;
};

// Calls body(job, pointer to the output's values) without the GIL.
template <typename Body>
void fill(Output out, Index n_rows, Index n_columns, Body&& body) {
  require(Index(out.shape(0)) == n_rows && Index(out.shape(1)) == n_columns, "wrong output shape");
  const bool wide = is_double(out);
  run_released([&](Job& job) {
    wide ? body(job, static_cast<double*>(out.data())) : body(job, static_cast<float*>(out.data()));
  });
}

// Calls body(pointer to the values) with their real type.
template <typename Body>
void typed(const Reals& array, Body&& body) {
  is_double(array) ? body(static_cast<const double*>(array.data()))
                   : body(static_cast<const float*>(array.data()));
}

// Calls body(first row, end) over parts of a table, in parallel if it is large.
template <typename Body>
void in_parts(Index n_rows, Index row_length, Body&& body) {
  const Index step = 1 + (1 << 15) / (row_length + 8);
  if (n_rows <= step) return body(0, n_rows);
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(n_rows, step), max_threads(), [&](Index task, int) {
      body(task * step, std::min(n_rows, (task + 1) * step));
    });
  });
}

}  // namespace gpusvm
