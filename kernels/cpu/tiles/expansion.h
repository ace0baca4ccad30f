// K(., Y) V for fixed Y and V, summed by segments of Y: the work of every prediction.
#pragma once

#include "cpu/tiles/blocks.h"
#include "cpu/tiles/single_row.h"
#include "cpu/tiles/weights.h"

namespace gpusvm {

class Expansion {
 public:
  Expansion(const Formula& formula, RowStore& store, const double* V, Index n_columns,
            std::vector<Index> segments)
      : formula_(formula), store_(store), V_(V), n_columns_(n_columns), segments_(segments) {}

  const RowStore& store() const { return store_; }
  Index n_outputs() const { return Index(segments_.size() - 1) * n_columns_; }

  template <typename Out>
  void evaluate(Job& job, const BorrowedMatrix& queries, SafeNorms safe, Out* out) {
    if (!store_.sparse && queries.n_rows <= kFewRows) {
      std::vector<double> scratch(queries.n_features);
      for (Index i = 0; i < queries.n_rows; ++i) {
        const double norm = store_.norm_of_row(queries, i, scratch.data());
        store_.with_rows(safe.accuracy(store_.kind, norm, store_.radius), [&](const auto& rows) {
          one_row(job, rows, queries, i, out + i * n_outputs());
        });
      }
      return;
    }
    for_query_groups(job, store_, queries, safe,
                     [&](const auto& rows, const auto& group, auto& room) {
                       many_rows(job, rows, group, room, out);
                     });
  }

 private:
  static constexpr Index kFewRows = 4;

  template <typename T>
  struct Packed {
    std::once_flag weights_once, panels_once[2];
    TiledWeights<T> weights;
    PanelSet<T> panels[2];  // of Y, by `ConvertedRows::direct`
  };

  template <typename T>
  const TiledWeights<T>& weights() {
    Packed<T>& packed = packed_;
    std::call_once(packed.weights_once, [&] { packed.weights = {V_, n_columns_, segments_}; });
    return packed.weights;
  }

  // The queries take the lanes, so no sum crosses them.
  template <typename T, typename Out>
  void many_rows(Job& job, const ConvertedRows<T>& rows, const PanelGroup<T>& group,
                 Workspace<T>& room, Out* out) {
    constexpr int W = kWidth<T>;
    const TiledWeights<T>& V = weights<T>();
    const Index width = n_columns_ * W;
    double* totals = room.totals.reserve(group.size * width);
    for (std::size_t s = 0, k = 0; s + 1 < segments_.size(); ++s) {
      std::fill_n(totals, group.size * width, 0.0);
      for (; k < V.segment_ends[s]; ++k) {
        if (k % 64 == 63 && job.stopped()) return;
        group.for_tiles(formula_, rows, V.pieces[k].rows, room, [&](int p, const Tile<T>& tile) {
          V.add_piece(k, tile, room.sums, totals + p * width);
        });
      }
      for (int p = 0; p < group.size; ++p) {
        write_lanes<W>(totals + p * width, n_columns_, group.panels[p].ids, n_outputs(),
                       out + s * n_columns_);
      }
    }
  }

  // A single query would leave the lanes empty, so here Y takes them.
  template <typename T, typename Out>
  void one_row(Job& job, const ConvertedRows<T>& rows, const BorrowedMatrix& queries, Index index,
               Out* out) {
    const Index d = rows.n_features;
    Packed<T>& packed = packed_;
    PanelSet<T>& panels = packed.panels[rows.direct];
    std::call_once(packed.panels_once[rows.direct], [&] {
      Job whole(Job::kUninterrupted);
      panels.assign(rows, {nullptr, 0, segments_.back()}, whole, 1);
    });
    ConvertedRows<T> query{rows.kind, false, true, rows.direct, d, d};
    queries.centred(index, rows.centre, query.storage.reserve(d));
    query.values = query.storage.data();
    *query.norms.reserve(1) = T(norm_of(query.values, d, rows.kind));

    const Buffer<T> entries(panels.size() * kWidth<T>);
    const Index kStep = d > 256 ? 3 : 33;
    const int threads = threads_for(4.0 * segments_.back(), d);
    job.parallel_for(ceil_div(panels.size(), kStep), threads, [&](Index task, int) {
      const Index first = task * kStep, count = std::min(kStep, panels.size() - first);
      kernel_row(formula_, panels, first, count, query, 0, &entries[first * kWidth<T>]);
    });

    const TiledWeights<T>& V = weights<T>();
    std::vector<double> totals(n_outputs());
    for (std::size_t k = 0, column = 0; k < V.pieces.size(); ++k) {
      const T* line = &entries[V.pieces[k].rows.first];
      for (Index c = 0; c < n_columns_; ++c, ++column) {
        const Index first = V.starts[column], count = V.starts[column + 1] - first;
        const T* values = V.values.data() + first;
        T sum = 0;
        if (count == V.pieces[k].rows.count) {
#pragma omp simd reduction(+ : sum)
          for (Index r = 0; r < count; ++r) sum += values[r] * line[r];
        } else {
          for (Index r = 0; r < count; ++r) sum += values[r] * line[V.places[first + r]];
        }
        totals[V.pieces[k].segment * n_columns_ + c] += sum;
      }
    }
    std::copy(totals.begin(), totals.end(), out);
  }

  const Formula formula_;
  RowStore& store_;
  const double* V_;
  const Index n_columns_;
  const std::vector<Index> segments_;
  struct : Packed<float>, Packed<double> {
  } packed_;
};

}  // namespace gpusvm
