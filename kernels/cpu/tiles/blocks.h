// Kernel blocks, and the choice of accuracy for each group of query rows.
#pragma once

#include "cpu/tiles/workspace.h"

namespace gpusvm {

// The limits on norms within which float32, and float64 without direct differences, are accurate.
struct SafeNorms {
  double single, twice;

  // An RBF entry is near zero unless both rows are far out, so there the smaller norm counts.
  Accuracy accuracy(int kind, double norm, double other) const {
    const double larger = std::max(norm, other);
    const double counted = kind == kRbf ? std::min(norm, other) : larger;
    if (counted <= single && larger < 1e24) return kSingle;
    return counted <= twice && larger < 1e280 ? kDouble : kDirect;
  }
};

// Calls body(rows, group, first row, workspace) over all rows of `queries`, in parallel, each part
// at the cheapest accuracy that its norms allow.
template <typename Body>
void for_query_groups(Job& job, RowStore& store, const BorrowedMatrix& queries, SafeNorms safe,
                      Body&& body) {
  const Index n = queries.n_rows;
  const int threads = threads_for(double(n) * store.matrix.n_rows, store.row_cost);
  const Index unit = safe.single < 0 ? kWidth<double> : kWidth<float>;
  const Index step = unit * std::clamp<Index>(n / (unit * 4 * threads), 1, kGroup);
  std::vector<Workspaces> rooms(threads);
  const auto accuracy_of = [&](RowList part, Workspace<double>& spare) {
    double* scratch = store.sparse ? nullptr : spare.packers[0].scratch(queries.n_features);
    double norm = 0;
    for (Index i = 0; i < part.count; ++i) {
      norm = std::max(norm, store.norm_of_row(queries, part[i], scratch));
    }
    return safe.accuracy(store.kind, norm, store.radius);
  };
  // All threads can convert the stored rows here; within the loop, only one would.
  if (threads > 1) store.with_rows(accuracy_of({nullptr, 0, 1}, rooms[0]), [](const auto&) {});
  job.parallel_for(ceil_div(n, step), threads, [&](Index task, int thread) {
    const RowList part = RowList{nullptr, 0, n}.part(task * step, step);
    store.with_rows(accuracy_of(part, rooms[thread]), [&](const auto& rows) {
      using T = std::decay_t<decltype(*rows.values)>;
      Workspace<T>& room = rooms[thread];
      for (Index i = 0; i < part.count; i += group_rows(rows)) {
        body(rows, PanelGroup<T>(rows, queries, part.part(i, group_rows(rows)), room), room);
      }
    });
  });
}

// out[i][j] = K(stored row i, row j of `columns`).
template <typename Out>
void kernel_block(Job& job, const Formula& formula, RowStore& store, const BorrowedMatrix& columns,
                  SafeNorms safe, Out* out) {
  const RowList all{nullptr, 0, store.matrix.n_rows};
  for_query_groups(job, store, columns, safe, [&](const auto& rows, const auto& group, auto& room) {
    for (Index first = 0; first < all.count && !job.stopped(); first += kTileRows) {
      const RowList ids = all.part(first, kTileRows);
      group.for_tiles(formula, rows, ids, room, [&](int p, const auto& tile) {
        const RowList lanes = group.panels[p].ids;
        for (Index r = 0; r < ids.count; ++r) {
          std::copy_n(tile.values[r], lanes.count, out + ids[r] * columns.n_rows + lanes.first);
        }
      });
    }
  });
}

}  // namespace gpusvm
