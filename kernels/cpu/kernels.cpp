// Python bindings for the kernel primitives. gpusvm/backends/cpu is the only caller.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "cpu/core/bindings.h"
#include "cpu/smo/dual_source.h"
#include "cpu/tiles/expansion.h"

using namespace gpusvm;

namespace {

using Limits = std::pair<double, double>;

void require_same_features(const RowStore& store, const BorrowedMatrix& other) {
  require(store.matrix.n_features == other.n_features, "the matrices differ in their features");
}

RowList problem_rows(const Array<const std::int32_t, 2>& ids, Index problem, Index count) {
  require(count >= 0 && count <= Index(ids.shape(1)), "a problem is larger than its arrays");
  return {ids.data(), problem * Index(ids.shape(1)), count};
}

RoundPlan read_plan(nb::handle plan) {
  const auto number = [&](const char* name) { return nb::cast<double>(plan.attr(name)); };
  const auto count = [&](const char* name) { return nb::cast<Index>(plan.attr(name)); };
  const auto flag = [&](const char* name) { return bool(nb::bool_(plan.attr(name))); };
  require(count("working_set") >= 8, "a working set needs at least 8 variables");
  return {count("whole_variables"),
          count("whole_rows"),
          count("working_set"),
          count("largest_set"),
          number("set_free_share"),
          number("whole_free_share"),
          number("whole_bytes"),
          number("round_share"),
          flag("single_rows"),
          flag("collapse"),
          number("relaxation"),
          number("active_set"),
          number("rank"),
          !plan.attr("cache").equal(nb::str("none")),
          plan.attr("cache").equal(nb::str("any rows")),
          number("read_cost"),
          number("store_cost"),
          number("shared_if_fits"),
          number("shared_if_uses"),
          flag("mirror"),
          number("shrink_rows"),
          number("shrink_share"),
          number("shrink_work"),
          number("shrink_variable_work")};
}

}  // namespace

void bind_kernels(nb::module_ module) {
  module.def("max_threads", &max_threads);

  nb::class_<HeldMatrix>(module, "Matrix")
      .def(nb::init<Reals>())
      .def(nb::init<Reals, Array<const std::int32_t, 1>, Array<const Index, 1>, Index>());

  nb::class_<Formula>(module, "Formula").def(nb::init<int, double, double, int>());

  nb::class_<RowStore>(module, "RowStore")
      .def(nb::init<const HeldMatrix&, int>(), nb::keep_alive<1, 2>())
      .def_ro("radius", &RowStore::radius)
      .def("copy_norms",
           [](const RowStore& self, Array<double, 1> out) {
             require(out.size() == self.norms.size(), "expected room for each row's norm");
             std::copy(self.norms.begin(), self.norms.end(), out.data());
           })
      .def_ro("sparse", &RowStore::sparse)
      .def_ro("longest_row", &RowStore::longest_row)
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

  // `table` is (least, most, free sum, free count) by constraint by problem.
  module.def("kkt_extremes", [](Array<const double, 2> lower, Array<const double, 2> upper,
                                Array<const double, 2> coef, Array<const double, 2> gradient,
                                Array<const bool, 1> per_sign, Array<double, 2> rising,
                                Array<double, 2> falling, Array<double, 3> table) {
    const Index width = coef.shape(1);
    in_parts(coef.shape(0), width, [&](Index begin, Index end) {
      for (Index p = begin, at = p * width; p < end; ++p, at += width) {
        const DualProblem problem{{nullptr, 0, width},
                                  lower.data() + at,
                                  upper.data() + at,
                                  const_cast<double*>(coef.data()) + at,
                                  const_cast<double*>(gradient.data()) + at,
                                  nullptr,
                                  0,
                                  per_sign(p)};
        for (std::size_t g = 0; g < table.shape(1); ++g) {
          const auto found = summarise_group(problem, g, rising.data() + at, falling.data() + at);
          for (int i = 0; i < 4; ++i) table(i, g, p) = found[i];
        }
      }
    });
  });

  nb::class_<DualSource> source(module, "DualSource");
  source.def(nb::init<const Formula&, RowStore&>(), nb::keep_alive<1, 3>());
  source.def("set_plan", [](DualSource& self, nb::handle plan, Index cache_bytes) {
    self.set_plan(read_plan(plan), cache_bytes);
  });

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

  source.def("refine", [](DualSource& self, Array<const std::int32_t, 2> rows,
                          Array<const Index, 1> n_rows, Array<const std::int32_t, 2> columns,
                          Array<const Index, 1> n_columns, Array<const double, 2> weights,
                          Array<const double, 1> gamma, Array<const double, 2> units,
                          Array<double, 2> out, Array<double, 2> bounds) {
    require(self.can_refine(), "only RBF products of dense rows can be refined");
    run_released([&](Job& job) {
      for (std::size_t p = 0, at = 0; p < rows.shape(0) && !job.stopped();
           ++p, at += rows.shape(1)) {
        self.refine(job,
                    {problem_rows(rows, p, n_rows(p)), problem_rows(columns, p, n_columns(p)),
                     weights.data() + p * weights.shape(1), gamma(p), out.data() + at},
                    {units(p, 0), units(p, 1)}, bounds.data() + at);
      }
    });
  });

  source.def_prop_ro("can_round", &DualSource::can_round);
  source.def_prop_ro("farthest_moved",
                     [](DualSource& self) { return self.rounded().farthest_moved; });
  source.def("rests", [](DualSource& self, Array<const std::int32_t, 1> ids, Array<float, 2> rests,
                         Array<double, 1> along) {
    require(rests.shape(0) == ids.size() && along.size() == ids.size() &&
                Index(rests.shape(1)) == self.n_features(),
            "expected room for each rounded row");
    self.rounded().rests({ids.data(), 0, Index(ids.size())}, rests.data(), along.data());
  });

  source.def("advance", [](DualSource& self, int accuracy, Array<const std::int32_t, 2> rows,
                           Array<const double, 2> lower, Array<const double, 2> upper,
                           Array<double, 2> coef, Array<double, 2> gradient,
                           Array<double, 2> travel, Array<const Index, 1> sizes,
                           Array<const double, 1> gamma, Array<const bool, 1> per_sign,
                           Array<const double, 1> tol, Array<const Index, 1> max_steps,
                           Array<Index, 1> steps) {
    std::vector<DualProblem> problems;
    for (std::size_t p = 0, at = 0; p < rows.shape(0); ++p, at += rows.shape(1)) {
      problems.push_back({problem_rows(rows, p, sizes(p)), lower.data() + at, upper.data() + at,
                          coef.data() + at, gradient.data() + at, travel.data() + at, gamma(p),
                          per_sign(p), tol(p), max_steps(p)});
    }
    run_released([&](Job& job) { self.advance(job, Accuracy(accuracy), problems, steps.data()); });
  });
}
