// Kernel blocks, and kernel products that never store the block.
#pragma once

#include "collapsed.h"
#include "tile.h"

namespace gpusvm {

// Below this many multiply-adds, waking a second thread costs more than it saves.
constexpr double kParallelWork = 1.5e6;
constexpr Index kEpilogueCost = 12;  // of one kernel entry, in dense features

inline int threads_for(double entries, Index row_cost) {
  return entries * double(row_cost + kEpilogueCost) < kParallelWork ? 1 : max_threads();
}

// Wide panels go in groups, so that a tile's rows are fetched from memory once for several.
constexpr int kGroup = 4;

template <typename T>
struct Workspace {
  PanelPacker<T> packers[kGroup];
  Tile<T> tile, sums;
  Buffer<double> totals;
};

// One thread's room for either precision.
struct Workspaces : Workspace<float>, Workspace<double> {
  Workspaces() {}  // not `= default`, under which a vector would clear the tiles
};

// Up to kGroup panels over consecutive members of a list.
template <typename T>
struct PanelGroup {
  PanelGroup(const Rows<T>& rows, const Matrix& matrix, RowList ids, Workspace<T>& room)
      : size(int(ceil_div(ids.count, kWidth<T>))) {
    for (int p = 0; p < size; ++p) {
      panels[p] = room.packers[p].pack(rows, matrix, ids.part(p * kWidth<T>, kWidth<T>));
    }
  }
  int size;
  Panel<T> panels[kGroup];
};

// The rows in one group. Sparse rows are small, and their panels are not.
template <typename T>
Index group_rows(const Rows<T>& rows) {
  return (rows.sparse ? 1 : kGroup) * kWidth<T>;
}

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
  job.parallel_for(ceil_div(n, step), threads, [&](Index task, int thread) {
    const RowList part = RowList{nullptr, 0, n}.part(task * step, step);
    Workspace<double>& spare = rooms[thread];
    double* scratch = store.sparse ? nullptr : spare.packers[0].scratch(queries.n_features);
    double norm = 0;
    for (Index i = 0; i < part.count; ++i) {
      norm = std::max(norm, store.norm_of_row(queries, part[i], scratch));
    }
    store.with_rows(safe.accuracy(store.kind, norm, store.radius), [&](const auto& rows) {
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
      for (int p = 0; p < group.size; ++p) {
        const RowList lanes = group.panels[p].ids;
        kernel_tile(formula, group.panels[p], rows, ids, room.tile.values[0]);
        for (Index r = 0; r < ids.count; ++r) {
          std::copy_n(room.tile.values[r], lanes.count,
                      out + ids[r] * columns.n_rows + lanes.first);
        }
      }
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
void ragged_products(Job& job, Formula formula, const Rows<T>& rows, Index row_cost,
                     const std::vector<RaggedProduct>& products) {
  if (formula.kind == kLinear) {
    CollapsedRows<T> sum(rows);
    for (const RaggedProduct& product : products) {
      sum.assign(product.columns, [&](Index j) { return product.weights[j]; });
      sum.products(job, threads_for(8.0 * product.rows.count, row_cost), product.rows, product.out);
    }
    return;
  }
  constexpr int W = kWidth<T>;
  const Index step = group_rows(rows);
  struct Task {
    Index product, first;
  };
  std::vector<Task> tasks;
  std::vector<std::vector<std::int32_t>> distinct(products.size()), position(products.size());
  double entries = 0;
  for (std::size_t p = 0; p < products.size(); ++p) {
    if (products[p].columns.count == 0) continue;
    distinct_rows(products[p].rows, distinct[p], position[p]);
    for (Index i = 0; i < Index(distinct[p].size()); i += step) tasks.push_back({Index(p), i});
    entries += double(distinct[p].size()) * products[p].columns.count;
  }
  const int threads = threads_for(entries, row_cost);
  std::vector<Workspaces> rooms(threads);
  job.parallel_for(Index(tasks.size()), threads, [&](Index t, int thread) {
    const auto [p, first] = tasks[t];
    const RaggedProduct& product = products[p];
    Workspace<T>& room = rooms[thread];
    const Formula own{formula.kind, product.gamma, formula.coef0, formula.degree};
    const RowList lanes =
        RowList{distinct[p].data(), 0, Index(distinct[p].size())}.part(first, step);
    const PanelGroup<T> group(rows, *rows.matrix, lanes, room);
    double totals[kGroup * W] = {};
    T weights[kTileRows];
    for (Index j = 0; j < product.columns.count && (j % 4096 || !job.stopped()); j += kTileRows) {
      const RowList ids = product.columns.part(j, kTileRows);
      std::copy_n(product.weights + j, ids.count, weights);
      for (int g = 0; g < group.size; ++g) {
        kernel_tile(own, group.panels[g], rows, ids, room.tile.values[0]);
        add_weighted(
            weights, ids.count, [&](Index r) { return room.tile.values[r]; }, totals + g * W);
      }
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
