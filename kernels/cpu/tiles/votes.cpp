// Python bindings for one-vs-one bookkeeping.
#include "cpu/core/bindings.h"
#include "cpu/tiles/election.h"

using namespace gpusvm;

namespace {

// Calls body(a row's pair values, the row, room for a value for each class).
template <typename Body>
void for_pair_values(const Reals& values, Index n_rows, Index k, Body&& body) {
  const Index n_pairs = k * (k - 1) / 2;
  require(Index(values.size()) == n_rows * n_pairs, "expected a value for each pair of classes");
  typed(values, [&](auto* from) {
    in_parts(n_rows, n_pairs, [&](Index begin, Index end) {
      std::vector<std::decay_t<decltype(*from)>> scratch(k);
      for (Index i = begin; i < end; ++i) body(from + i * n_pairs, i, scratch.data());
    });
  });
}

}  // namespace

void bind_votes(nb::module_ module) {
  module.def("join_pairs", [](Reals sums, Index k, Reals intercept, Output out) {
    const Index n_rows = out.shape(0), n_pairs = k * (k - 1) / 2;
    require(Index(sums.size()) == 2 * n_rows * n_pairs && Index(out.shape(1)) == n_pairs &&
                Index(intercept.size()) == n_pairs && intercept.dtype() == out.dtype(),
            "expected two sums and an intercept for each pair of classes");
    typed(sums, [&](auto* from) {
      typed(intercept, [&](auto* offsets) {
        auto* values = static_cast<std::decay_t<decltype(*offsets)>*>(out.data());
        in_parts(n_rows, n_pairs, [&](Index begin, Index end) {
          for (Index i = begin; i < end; ++i) {
            join_pairs(from + 2 * i * n_pairs, k, offsets, values + i * n_pairs);
          }
        });
      });
    });
  });

  module.def(
      "winners",
      [](Reals values, Array<const std::int32_t, 1> rank, Array<std::int32_t, 1> out,
         double error) {
        for_pair_values(values, out.size(), rank.size(), [&](auto* pairs, Index i, auto* scratch) {
          out(i) = std::int32_t(winner(pairs, rank.size(), rank.data(), scratch, error));
        });
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg() = 0.0);

  // `entries` has a row for each vector, and a column for each winner.
  module.def("elect", [](Array<const double, 2> entries, Array<const double, 2> V,
                         Array<const Index, 1> segments, Array<const double, 1> intercept,
                         Array<const std::int32_t, 1> rank, Array<std::int32_t, 1> out) {
    const Index m = entries.shape(0), n = entries.shape(1), k = rank.size();
    require(Index(segments.size()) == k + 1 && segments(0) == 0 && segments(k) == m &&
                std::is_sorted(segments.data(), segments.data() + k + 1) &&
                Index(V.size()) == m * (k - 1) && Index(intercept.size()) == k * (k - 1) / 2 &&
                Index(out.size()) == n,
            "expected a one-vs-one model and its kernel values");
    constexpr Index kRows = 8;  // which share a cache line
    run_released([&](Job& job) {
      job.parallel_for(ceil_div(n, kRows), max_threads(), [&](Index task, int) {
        Election election(V.data(), segments.data(), intercept.data(), rank.data(), k);
        const Index first = task * kRows, count = std::min(kRows, n - first);
        const Buffer<double> rows(count * m);
        for (Index r = 0; r < m; ++r) {
          for (Index i = 0; i < count; ++i) rows[i * m + r] = entries(r, first + i);
        }
        for (Index i = 0; i < count && !job.stopped(); ++i) {
          out(first + i) = std::int32_t(election.winner_of(&rows[i * m]));
        }
      });
    });
  });

  module.def("class_scores", [](Reals values, Output out) {
    require(values.dtype() == out.dtype(), "scores have the values' dtype");
    const Index k = out.shape(1);
    for_pair_values(values, out.shape(0), k, [&](auto* pairs, Index i, auto* scratch) {
      class_scores(pairs, k, scratch, static_cast<decltype(scratch)>(out.data()) + i * k);
    });
  });
}
