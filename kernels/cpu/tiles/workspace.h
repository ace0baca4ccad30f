// Threads' room for tiles, and the groups of panels that they work through.
#pragma once

#include "cpu/tiles/tile.h"

namespace gpusvm {

// Wide panels go in groups, so that a tile's rows are fetched from memory once for several.
constexpr int kGroup = 4;

template <typename T>
struct Workspace {
  PanelPacker<T> packers[kGroup];
  Tile<T> tiles[kGroup], sums;
  Buffer<double> totals;
};

// One thread's room for either precision.
struct Workspaces : Workspace<float>, Workspace<double> {
  Workspaces() {}  // not `= default`, under which a vector would clear the tiles
};

// Some of a job's threads, each with its room.
struct Team {
  Team(Job& job, int threads) : job(job), rooms(threads) {}

  int size() const { return int(rooms.size()); }
  int threads_for(double entries, Index cost) const {
    return std::min(size(), gpusvm::threads_for(entries, cost));
  }

  Job& job;
  std::vector<Workspaces> rooms;
};

// The rows in one group. Sparse rows are small, and their panels are not.
template <typename T>
Index group_rows(const ConvertedRows<T>& rows) {
  return (rows.sparse ? 1 : kGroup) * kWidth<T>;
}

// The same, or fewer panels' worth if `count` rows would leave the threads too few groups.
template <typename T>
Index task_rows(const ConvertedRows<T>& rows, Index count, int threads) {
  return std::clamp<Index>(count / (4 * threads) / kWidth<T> * kWidth<T>, kWidth<T>,
                           group_rows(rows));
}

// Up to kGroup panels over consecutive members of a list.
template <typename T>
struct PanelGroup {
  PanelGroup() = default;
  PanelGroup(const ConvertedRows<T>& rows, const BorrowedMatrix& matrix, RowList ids,
             Workspace<T>& room)
      : size(int(ceil_div(ids.count, kWidth<T>))) {
    for (int p = 0; p < size; ++p) {
      panels[p] = room.packers[p].pack(rows, matrix, ids.part(p * kWidth<T>, kWidth<T>));
    }
  }

  // Calls body(p, tile) with each panel's kernel values against the stored rows `ids`.
  template <typename Body>
  GPUSVM_INLINE void for_tiles(const Formula& formula, const ConvertedRows<T>& rows, RowList ids,
                               Workspace<T>& room, Body&& body) const {
    // All panels pass over one stretch of wide rows while it is in the second-level cache.
    constexpr Index kStretch = 2048 / sizeof(T);
    const Index d = rows.n_features;
    const bool wide = rows.is_product() && d > 2 * kStretch;
    for (Index k = 0; wide && k < d; k += kStretch) {
      for (int p = 0; p < size; ++p) {
        dense_products(panels[p], rows, ids, k, std::min(k + kStretch, d), room.tiles[p].values[0]);
      }
    }
    for (int p = 0; p < size; ++p) {
      Tile<T>& tile = room.tiles[wide ? p : 0];
      (wide ? finish_tile<T> : kernel_tile<T>)(formula, panels[p], rows, ids, tile.values[0]);
      body(p, tile);
    }
  }

  int size = 0;
  Panel<T> panels[kGroup];
};

}  // namespace gpusvm
