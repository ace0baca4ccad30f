// Kernel blocks, and kernel products that never store the block.
#pragma once

#include "cpu/smo/shared_rows.h"
#include "cpu/tiles/collapsed.h"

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
void for_query_groups(Job& job, RowStore& store, const Matrix& queries, SafeNorms safe,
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
void kernel_block(Job& job, const Formula& formula, RowStore& store, const Matrix& columns,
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

// Ragged products for the dual solver: out[p][i] = sum_j K(rows[p][i], columns[p][j])
// weights[p][j].
struct RaggedProduct {
  RowList rows, columns;
  const double* weights;
  double gamma;
  double* out;
};

// The list without its repeats, which are neighbours; `position` maps each member to its place.
inline void distinct_rows(RowList list, std::vector<std::int32_t>& rows,
                          std::vector<std::int32_t>& position) {
  rows.clear(), position.resize(list.count);
  for (Index i = 0; i < list.count; ++i) {
    if (i == 0 || list[i] != list[i - 1]) rows.push_back(std::int32_t(list[i]));
    position[i] = std::int32_t(rows.size()) - 1;
  }
}

template <typename T>
void ragged_products(Job& job, Formula formula, const Rows<T>& rows, SharedRows<T>& shared,
                     const std::vector<RaggedProduct>& products) {
  Team team(job, max_threads());
  if (formula.kind == kLinear) {
    CollapsedRows<T> sum(rows);
    for (const RaggedProduct& product : products) {
      sum.assign(product.columns, [&](Index j) { return product.weights[j]; });
      sum.products(job, threads_for(8.0 * product.rows.count, rows.cost), product.rows,
                   product.out);
    }
    return;
  }
  for (const RaggedProduct& product : products) {
    if (!shared.serves(product.gamma, rows)) continue;
    shared.rent(team, double(product.rows.count) * product.columns.count);
  }
  constexpr int W = kWidth<T>;
  struct Task {
    Index product, first, count;
  };
  std::vector<Task> tasks;
  std::vector<std::vector<std::int32_t>> distinct(products.size()), position(products.size());
  double entries = 0;
  for (std::size_t p = 0; p < products.size(); ++p) {
    const RaggedProduct& product = products[p];
    if (product.columns.count == 0) continue;
    if (shared.serves(product.gamma, rows) &&
        shared.multiply(team, product.rows, product.columns, product.weights, product.out,
                        products.size() == 1)) {
      continue;
    }
    distinct_rows(product.rows, distinct[p], position[p]);
    const Index count = Index(distinct[p].size());
    const Index step = task_rows(rows, count * products.size(), team.size());
    for (Index i = 0; i < count; i += step) tasks.push_back({Index(p), i, step});
    entries += double(distinct[p].size()) * products[p].columns.count;
  }
  job.parallel_for(Index(tasks.size()), threads_for(entries, rows.cost), [&](Index t, int thread) {
    const auto [p, first, count] = tasks[t];
    const RaggedProduct& product = products[p];
    Workspace<T>& room = team.rooms[thread];
    const Formula own{formula.kind, product.gamma, formula.coef0, formula.degree};
    const RowList lanes = list_of(distinct[p]).part(first, count);
    const PanelGroup<T> group(rows, *rows.matrix, lanes, room);
    double totals[kGroup * W] = {};
    T weights[kTileRows];
    for (Index j = 0; j < product.columns.count && (j % 4096 || !job.stopped()); j += kTileRows) {
      const RowList ids = product.columns.part(j, kTileRows);
      std::copy_n(product.weights + j, ids.count, weights);
      group.for_tiles(own, rows, ids, room, [&](int g, const Tile<T>& tile) {
        add_weighted(weights, ids.count, [&](Index r) { return tile.values[r]; }, totals + g * W);
      });
    }
    std::copy_n(totals, lanes.count, product.out + first);
  });
  // Backwards, since a row's position never exceeds its index.
  for (std::size_t p = 0; p < products.size(); ++p) {
    for (Index i = Index(position[p].size()); i-- > 0;) {
      products[p].out[i] = products[p].out[position[p][i]];
    }
  }
}

}  // namespace gpusvm
