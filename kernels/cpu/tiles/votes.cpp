// Python bindings for one-vs-one bookkeeping.
#include "cpu/tiles/votes.h"

#include "cpu/core/bindings.h"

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

  module.def("class_scores", [](Reals values, Output out) {
    require(values.dtype() == out.dtype(), "scores have the values' dtype");
    const Index k = out.shape(1);
    for_pair_values(values, out.shape(0), k, [&](auto* pairs, Index i, auto* scratch) {
      class_scores(pairs, k, scratch, static_cast<decltype(scratch)>(out.data()) + i * k);
    });
  });
}
