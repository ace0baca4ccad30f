// Bindings for the linear models' products and coordinate sweeps.
// gpusvm/backends/cpu/linear.py allocates every array and documents the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <optional>
#include <variant>

#include "cpu/linear/coupled.h"
#include "cpu/linear/gram.h"
#include "cpu/linear/losses.h"
#include "cpu/linear/pairs.h"
#include "cpu/linear/primal.h"
#include "cpu/linear/side_by_side.h"
#include "cpu/linear/softmax.h"
#include "cpu/linear/solve.h"

namespace nb = nanobind;

namespace gpusvm::linear {
namespace {

template <typename T>
using Input = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using In = Input<double>;
using Out = nb::ndarray<double, nb::c_contig, nb::device::cpu>;
using Untyped = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

enum Kind { kMargin, kRegression, kLogistic, kCrammerSinger, kMultinomial };  // as in Python

// Views values that the Python owner keeps alive.
struct Matrix {
  std::variant<Design<DenseRows<float>>, Design<DenseRows<double>>, Design<SparseRows<float>>,
               Design<SparseRows<double>>>
      design;
  // These are copies if they came with other types. Each type of index costs seconds to compile.
  std::optional<Input<std::int32_t>> columns;
  std::optional<Input<Index>> offsets;

  template <typename Body>
  void run(Body&& body) const {
    run_released([&](Job& job) { std::visit([&](const auto& x) { body(job, x); }, design); });
  }
};

// Without `columns` the rows are dense, and any `offsets` pick some of them.
Matrix matrix(Untyped values, std::optional<Input<std::int32_t>> columns,
              std::optional<Input<Index>> offsets, Index n_rows, Index n_columns, double bias) {
  const Index* starts = offsets ? offsets->data() : nullptr;
  const auto view = [&](auto zero) -> decltype(Matrix::design) {
    using Real = decltype(zero);
    const Real* data = static_cast<const Real*>(values.data());
    if (!columns) return Design<DenseRows<Real>>{{data, n_rows, n_columns, starts}, bias};
    return Design<SparseRows<Real>>{{data, columns->data(), starts, n_rows, n_columns}, bias};
  };
  return {values.itemsize() == 4 ? view(0.0f) : view(0.0), columns, offsets};
}

// Runs solve(problem) for each row of `outcomes` on its own thread, and stores how it ended.
GPUSVM_OUTLINE void each_problem(Job& job, Out& outcomes, Callback<Outcome(Index)> solve) {
  job.parallel_for(outcomes.shape(0), max_threads(), [&](Index k, int) {
    const Outcome outcome = solve(k);
    outcomes.data()[2 * k] = outcome.passes, outcomes.data()[2 * k + 1] = outcome.converged;
  });
}

void dual_sweeps(const Matrix& matrix, int kind, bool squared, double epsilon, In target, In cost,
                 Out beta, Out W, In tol, In max_passes, std::uint64_t seed,
                 std::array<double, 7> free_set, Out outcomes) {
  const auto plan = std::apply([](auto... each) { return FreeSetPlan{each...}; }, free_set);
  matrix.run([&](Job& job, const auto& x) {
    using X = std::decay_t<decltype(x)>;
    each_problem(job, outcomes, [&](Index k) {
      const Index at = k * x.n_rows;
      const auto solve = [&](auto rule) {
        return sweep_rows(job, rule, target.data() + at, cost.data() + at, beta.data() + at,
                          tol.data()[k], max_passes.data()[k], seed);
      };
      double* w = W.data() + k * x.width();
      if (max_passes.data()[k] < 1) return Outcome{0, false};
      return kind == kLogistic
                 ? solve(LogisticRule<X>{{}, x, w})
                 : solve(PiecewiseRule<X>{{}, x, w, squared, kind == kRegression, epsilon, plan});
    });
  });
}

void side_by_side_sweeps(const Matrix& matrix, bool squared,
                         nb::ndarray<float, nb::c_contig, nb::device::cpu> values, double tol,
                         double max_passes, std::uint64_t seed, Out passes) {
  matrix.run([&](Job& job, const auto& x) {
    if constexpr (!std::decay_t<decltype(x)>::kDense) {
      sweep_side_by_side(job, x, squared, values.shape(0), values.data(), tol, max_passes, seed,
                         passes.data());
    }
  });
}

void crammer_singer_sweeps(const Matrix& matrix, Input<std::int64_t> labels, In cost, Out shares,
                           Out W, double tol, double max_passes, std::uint64_t seed, Out outcomes) {
  matrix.run([&](Job& job, const auto& x) {
    using Rule = CrammerSingerRule<std::decay_t<decltype(x)>>;
    std::vector<typename Rule::Item> items;
    for (Index i = 0; i < x.n_rows; ++i) {
      if (cost.data()[i] > 0) items.push_back({i, labels.data()[i], cost.data()[i], x.norm2(i)});
    }
    Rule rule(x, W.shape(0), shares.data(), W.data());
    each_problem(job, outcomes,
                 [&](Index) { return sweep(job, items, rule, tol, max_passes, seed); });
  });
}

void softmax_sweeps(const Matrix& matrix, Input<std::int64_t> labels, In cost, In intercepts,
                    In mobility, Out W, Out duals, double tol, double max_sum, double max_passes,
                    std::uint64_t seed, Out outcomes) {
  matrix.run([&](Job& job, const auto& x) {
    using Rule = SoftmaxRule<std::decay_t<decltype(x)>>;
    std::vector<typename Rule::Item> items;
    for (Index i = 0; i < x.n_rows; ++i) {
      if (cost.data()[i] > 0) items.push_back({i, int(labels.data()[i]), float(cost.data()[i])});
    }
    Rule rule(x, items, W.shape(0), intercepts.data(), mobility.data(), tol, max_sum);
    each_problem(job, outcomes,
                 [&](Index) { return sweep(job, items, rule, tol, max_passes, seed); });
    rule.write(cost.data(), labels.data(), W.data(), duals.data());
  });
}

void pair_sweeps(const Matrix& matrix, In cost, Out beta, Out W, double tol, double max_passes,
                 Out outcomes) {
  matrix.run([&](Job& job, const auto& x) {
    each_problem(job, outcomes, [&](Index) {
      return sweep_pairs(job, x, cost.data(), beta.data(), W.data(), tol, max_passes);
    });
  });
}

// H holds a matrix for each problem or, given the `transposed` rows, their curvatures.
void lasso(const Matrix* transposed, double bias, In H, In gradient, In diagonal, In penalty,
           double l2, Out V, In tol, double max_passes, std::uint64_t seed, Out outcomes) {
  const Index width = V.shape(1);
  const auto sweep_each = [&](Job& job, auto hessian_of) {
    each_problem(job, outcomes, [&](Index k) {
      if (std::isinf(tol.data()[k])) return Outcome{0, true};
      const Index at = k * width;
      LassoRule<decltype(hessian_of(k))> rule{
          {}, hessian_of(k), gradient.data() + at, diagonal.data() + at, penalty.data(),
          l2, V.data() + at};
      return sweep_columns(job, std::move(rule), width, tol.data()[k], max_passes, seed);
    });
  };
  if (!transposed) {
    const auto stored = [&](Index k) { return StoredHessian{H.data() + k * width * width, width}; };
    return run_released([&](Job& job) { sweep_each(job, stored); });
  }
  transposed->run([&](Job& job, const auto& columns) {
    using Columns = std::decay_t<decltype(columns)>;
    if (H.shape(0) > V.shape(0)) {
      return sweep_each(job,
                        [&](Index) { return CoupledHessian(columns, bias, H.data(), H.shape(0)); });
    }
    sweep_each(job, [&](Index k) {
      return FactoredHessian<Columns>{columns, bias, H.data() + k * columns.n_columns};
    });
  });
}

// A factor for each problem of a batch.
class Factors {
 public:
  Factors(In H, In ridge) : order_(ridge.shape(1)), factors_(ridge.shape(0)) {
    run_released([&](Job& job) {
      job.parallel_for(factors_.size(), order_ > 32 ? max_threads() : 1, [&](Index k, int) {
        const auto entry = [own = H.data() + k * order_ * order_, order = order_](
                               Index i, Index j) { return own[i * order + j]; };
        factors_[k].emplace(job, order_, entry, ridge.data() + k * order_);
      });
    });
  }

  Factors(const Factors&) = delete;

  void solve(Out B) {
    run_released([&](Job& job) {
      job.parallel_for(factors_.size(), order_ > 256 ? max_threads() : 1,
                       [&](Index k, int) { factors_[k]->solve(B.data() + k * order_); });
    });
  }

 private:
  Index order_;
  std::vector<std::optional<Cholesky>> factors_;
};

void solve_rows(In K, Input<Index> starts, Input<Index> rows, Input<Index> pairs,
                In inverse_curvature, In ridge, Out b) {
  const Index stride = K.shape(1);
  run_released([&](Job& job) {
    job.parallel_for(starts.size() - 1, b.size() > 64 ? max_threads() : 1, [&](Index k, int) {
      const Index first = starts.data()[k], *row = rows.data() + first;
      const double *inverse = inverse_curvature.data() + first, *products = K.data();
      const auto plain = [=](Index i, Index j) {
        return products[row[i] * stride + row[j]] + (row[i] == row[j] ? inverse[i] : 0);
      };
      const auto paired = [plain, pair = pairs.data()](Index i, Index j) {
        const Index *u = pair + 2 * i, *v = pair + 2 * j;
        return plain(i, j) * ((u[0] == v[0]) + (u[1] == v[1]) - (u[0] == v[1]) - (u[1] == v[0]));
      };
      const auto solve_with = [&](auto entry) {
        Cholesky(job, starts.data()[k + 1] - first, entry, ridge.data() + first)
            .solve(b.data() + first);
      };
      pairs.size() ? solve_with(paired) : solve_with(plain);
    });
  });
}

void try_loss(int kind, double sigma, double epsilon, double bound, In target, In centre, In cost,
              In Z, In shift, In lengths, Out moved, Out duals, Out curvature, Out sums) {
  const Trial trial{target.data(), centre.data(), cost.data(),  Z.data(),
                    shift.data(),  moved.data(),  duals.data(), curvature.data()};
  const Index batch = Z.shape(0), n_rows = Z.shape(1);
  run_released([&](Job& job) {
    const auto run = [&](auto loss, Index effort) {
      try_lengths(job, loss, trial, lengths.size(), n_rows, effort * Z.size(), lengths.data(),
                  sums.data());
    };
    if (kind == kLogistic) return run(LogisticLoss{}, 8);
    if (kind == kMultinomial) return run(MultinomialLoss{batch, n_rows}, 8);
    if (kind == kCrammerSinger) return run(CrammerSingerLoss{sigma, batch, n_rows}, 8);
    run(PiecewiseLoss{sigma, epsilon, bound, kind == kRegression}, 2);
  });
}

}  // namespace
}  // namespace gpusvm::linear

void bind_linear(nb::module_ module) {
  using namespace gpusvm;
  using namespace gpusvm::linear;
  nb::class_<Matrix>(module, "Matrix");
  module.def("matrix", &matrix, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg());
  module.def("forward", [](const Matrix& matrix, In W, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      forward(job, x, W.shape(0), W.data(), nullptr, out.data());
    });
  });
  module.def("forward_where", [](const Matrix& matrix, In D, In W, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      forward(job, x, W.shape(0), W.data(), D.data(), out.data());
    });
  });
  module.def("backward", [](const Matrix& matrix, In U, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      backward(job, x, U.shape(0), U.data(), nullptr, out.data());
    });
  });
  module.def("normal", [](const Matrix& matrix, In D, In V, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      backward(job, x, D.shape(0), D.data(), V.data(), out.data());
    });
  });
  module.def("coupled_normal", [](const Matrix& matrix, In D, In V, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      coupled_normal(job, x, D.shape(0), D.data(), V.data(), out.data());
    });
  });
  module.def("sparse_times", [](const Matrix& matrix, bool transposed, In B, Out out) {
    matrix.run([&](Job& job, const auto& x) {
      if constexpr (!std::decay_t<decltype(x)>::kDense) {
        sparse_times(job, x, transposed, B.shape(1), B.data(), out.data());
      }
    });
  });
  module.def("inverse_cholesky", [](In H, Out inverse) {
    const Index order = H.shape(0);
    const std::vector<double> ridge(order);
    const auto entry = [h = H.data(), order](Index i, Index j) { return h[i * order + j]; };
    run_released(
        [&](Job& job) { Cholesky(job, order, entry, ridge.data()).invert(job, inverse.data()); });
  });
  module.def("squares", [](const Matrix& matrix, In D, Out out) {
    matrix.run([&](Job& job, const auto& x) { squares(job, x, D.shape(0), D.data(), out.data()); });
  });
  module.def("gram", [](const Matrix& matrix, In D, Out out) {
    matrix.run([&](Job& job, const auto& x) { gram(job, x, D.shape(0), D.data(), out.data()); });
  });
  nb::class_<Factors>(module, "Factors").def(nb::init<In, In>()).def("solve", &Factors::solve);
  module.def("solve_rows", &solve_rows);
  module.def("try_lengths", &try_loss);
  module.def("dual_sweeps", &dual_sweeps);
  module.def("side_by_side_sweeps", &side_by_side_sweeps);
  module.def("crammer_singer_sweeps", &crammer_singer_sweeps);
  module.def("softmax_sweeps", &softmax_sweeps);
  module.def("pair_sweeps", &pair_sweeps);
  module.def("lasso", &lasso, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}
