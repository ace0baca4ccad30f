// Python bindings for the kernel primitives. gpusvm/backends/cpu is the only caller.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "dual_source.h"
#include "expansion.h"

namespace nb = nanobind;
using namespace gpusvm;

namespace {

template <typename T, int dimensions>
using Array = nb::ndarray<T, nb::ndim<dimensions>, nb::c_contig, nb::device::cpu>;
using Reals = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Limits = std::pair<double, double>;

void require(bool holds, const char* message) {
  if (!holds) throw nb::value_error(message);
}

template <typename A>
bool is_double(const A& array) {
  const bool wide = array.dtype() == nb::dtype<double>();
  require(wide || array.dtype() == nb::dtype<float>(), "expected float32 or float64 values");
  return wide;
}

// A Matrix that keeps its arrays alive.
struct HeldMatrix : Matrix {
  explicit HeldMatrix(Reals dense) : values_(dense) {
    require(dense.ndim() == 2, "expected a two-dimensional array");
    *static_cast<Matrix*>(this) = {dense.data(), ::is_double(dense),    nullptr,
                                   nullptr,      Index(dense.shape(0)), Index(dense.shape(1))};
  }
  HeldMatrix(Reals data, Array<const std::int32_t, 1> indices, Array<const Index, 1> starts,
             Index n_features)
      : values_(data), indices_(indices), starts_(starts) {
    *static_cast<Matrix*>(this) = {data.data(),   ::is_double(data),        indices.data(),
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

void require_same_features(const RowStore& store, const Matrix& other) {
  require(store.matrix.n_features == other.n_features, "the matrices differ in their features");
}

RowList problem_rows(const Array<const std::int32_t, 2>& ids, Index problem, Index count) {
  require(count >= 0 && count <= Index(ids.shape(1)), "a problem is larger than its arrays");
  return {ids.data(), problem * Index(ids.shape(1)), count};
}

}  // namespace

NB_MODULE(MODULE_NAME, module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold a model until the process ends
  module.def("max_threads", &max_threads);

  nb::class_<HeldMatrix>(module, "Matrix")
      .def(nb::init<Reals>())
      .def(nb::init<Reals, Array<const std::int32_t, 1>, Array<const Index, 1>, Index>());

  nb::class_<Formula>(module, "Formula").def(nb::init<int, double, double, int>());

  nb::class_<RowStore>(module, "RowStore")
      .def(nb::init<const HeldMatrix&, int>(), nb::keep_alive<1, 2>())
      .def_ro("radius", &RowStore::radius)
      .def_ro("sparse", &RowStore::sparse)
      .def_ro("row_cost", &RowStore::row_cost);

  nb::class_<Expansion>(module, "Expansion")
      .def(
          "__init__",
          [](Expansion* self, const Formula& formula, RowStore& store, Array<const double, 2> V,
             std::vector<Index> segments) {
            require(segments.size() > 1 && segments[0] == 0 &&
                        std::is_sorted(segments.begin(), segments.end()) &&
                        segments.back() == store.matrix.n_rows &&
                        segments.back() == Index(V.shape(0)),
                    "segments and weights must cover the rows");
            new (self) Expansion(formula, store, V.data(), V.shape(1), segments);
          },
          nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("evaluate", [](Expansion& self, const HeldMatrix& queries, Limits safe, Output out) {
        require_same_features(self.store(), queries);
        fill(out, queries.n_rows, self.n_outputs(), [&](Job& job, auto* values) {
          self.evaluate(job, queries, {safe.first, safe.second}, values);
        });
      });

  module.def("kernel_block", [](const Formula& formula, RowStore& store, const HeldMatrix& columns,
                                Limits safe, Output out) {
    require_same_features(store, columns);
    fill(out, store.matrix.n_rows, columns.n_rows, [&](Job& job, auto* values) {
      kernel_block(job, formula, store, columns, {safe.first, safe.second}, values);
    });
  });

  nb::class_<DualSource> source(module, "DualSource");
  source.def(nb::init<const Formula&, RowStore&, Index>(), nb::keep_alive<1, 3>());

  source.def("product", [](DualSource& self, int accuracy, Array<const std::int32_t, 2> rows,
                           Array<const Index, 1> n_rows, Array<const std::int32_t, 2> columns,
                           Array<const Index, 1> n_columns, Array<const double, 2> weights,
                           Array<const double, 1> gamma, Array<double, 2> out) {
    std::vector<RaggedProduct> products;
    for (std::size_t p = 0; p < rows.shape(0); ++p) {
      products.push_back({problem_rows(rows, p, n_rows(p)), problem_rows(columns, p, n_columns(p)),
                          weights.data() + p * weights.shape(1), gamma(p),
                          out.data() + p * out.shape(1)});
    }
    run_released([&](Job& job) { self.multiply(job, Accuracy(accuracy), products); });
  });

  source.def("advance", [](DualSource& self, int accuracy, Array<const std::int32_t, 2> rows,
                           Array<const double, 2> lower, Array<const double, 2> upper,
                           Array<double, 2> coef, Array<double, 2> gradient,
                           Array<const Index, 1> sizes, Array<const double, 1> gamma,
                           Array<const bool, 1> per_sign, Array<const double, 1> tol,
                           Array<const Index, 1> max_steps, bool shrinking, Array<Index, 1> steps) {
    std::vector<Problem> problems;
    for (std::size_t p = 0, at = 0; p < rows.shape(0); ++p, at += rows.shape(1)) {
      problems.push_back({problem_rows(rows, p, sizes(p)), lower.data() + at, upper.data() + at,
                          coef.data() + at, gradient.data() + at, gamma(p), per_sign(p), tol(p),
                          max_steps(p)});
    }
    run_released([&](Job& job) {
      self.advance(job, Accuracy(accuracy), problems, shrinking, steps.data());
    });
  });
}
