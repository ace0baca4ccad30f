// The kernel rows of one problem: where they are kept, and the gradient changes that they give.
#pragma once

#include "cpu/smo/selection.h"
#include "cpu/tiles/products.h"

namespace gpusvm {

// A change in the coefficient of a data row, given by its place among the problem's distinct rows.
struct Move {
  Index position;
  double change;
  bool is_free;
};

template <typename T>
class ProblemRows {
 public:
  // Only a worker that is `alone` may add to the shared rows.
  ProblemRows(Team& team, const Formula& formula, const Rows<T>& rows, SharedRows<T>& shared,
              bool alone)
      : team_(team),
        formula_(formula),
        rows_(rows),
        shared_(shared),
        alone_(alone),
        collapsed_(rows) {}

  std::vector<std::int32_t> distinct, position;  // the data rows, and each variable's among them

  void begin(const Problem& problem) {
    distinct_rows(problem.rows, distinct, position);
    own_ = false, n_moves_ = 0;
    sharing_ = shared_.serves(problem.gamma, rows_);
  }

  // Under the linear kernel the moves add up to one vector, and no rows are needed.
  bool collapses() const { return formula_.kind == kLinear; }

  // A data row's stored kernel values: among the distinct rows, or among all rows. Null if absent.
  const T* own_row(Index place) const { return own_ ? cache_.find(place) : nullptr; }
  const T* shared_row(Index row) const { return sharing_ ? shared_.find(row) : nullptr; }

  // For a problem that needs all its rows. They are better shared if some are, or if they repeat.
  void share_all() {
    const Index m = Index(distinct.size());
    if (sharing_ && alone_ && 2 * m > n_rows() &&
        (!shared_.is_empty() || Index(position.size()) >= 2 * m) && shared_.make_sure_of(m)) {
      shared_.add(team_, list_of(distinct));
    }
  }

  // Notes entries that a working set is about to compute and no update of gradients would store.
  void rent(double entries) {
    if (sharing_ && alone_) shared_.rent(team_, entries);
  }

  // Settles where up to `count` rows of the next round come from.
  void choose(Index count, Index cache_bytes) {
    if (own_) return;
    const Index m = Index(distinct.size());
    const Index spare = std::max<Index>(cache_bytes - shared_.bytes(), 0);
    // A small problem that keeps returning to its rows is better off with short copies.
    const bool copies = 2 * m < n_rows() && n_moves_ > m && m * m * Index(sizeof(T)) < 2 * spare;
    // The rows of a small part of the data are not worth computing at their whole length.
    const bool adds =
        alone_ && rows_.cost > kStoreCost && (!shared_.is_empty() || 5 * m >= n_rows());
    own_ = !sharing_ || collapses() || copies || !shared_.beats(m) ||
           !(shared_.is_complete() || (adds && shared_.make_sure_of(count)));
    if (!own_) return;
    if (!collapses()) lanes_.assign(rows_, list_of(distinct), team_.job, team_.size());
    const bool stores = !collapses() && rows_.cost > kNarrowCost;
    cache_.reset(list_of(distinct), stores ? std::max<Index>(cache_bytes - shared_.bytes(), 0) : 0);
  }

  void update_gradients(const Problem& problem, const std::vector<Move>& moves) {
    weights_.clear(), missing_.clear(), lines_.clear();
    for (const Move& move : moves) {
      weights_.push_back(T(move.change)), missing_.push_back(distinct[move.position]);
    }
    changes_.resize(round_up(own_ ? distinct.size() : n_rows(), W));
    !own_ ? sum_shared_rows() : collapses() ? sum_collapsed(moves) : sum_own_rows(moves);
    const Index n = problem.size();
    if (!own_) {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[problem.rows[i]];
    } else if (n == Index(distinct.size())) {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[i];
    } else {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[position[i]];
    }
  }

 private:
  static constexpr int W = kWidth<T>;

  Index n_rows() const { return rows_.matrix->n_rows; }

  void sum_collapsed(const std::vector<Move>& moves) {
    collapsed_.assign(list_of(missing_), [&](Index j) { return moves[j].change; });
    collapsed_.products(team_.job, team_.threads_for(8.0 * distinct.size(), rows_.cost),
                        list_of(distinct), changes_.data());
  }

  void sum_shared_rows() {
    n_moves_ += Index(missing_.size());
    if (!shared_.is_complete()) shared_.add(team_, list_of(missing_));
    for (const std::int32_t row : missing_) lines_.push_back(shared_.find(row));
    sum_stored_rows(team_, lines_, weights_, Index(changes_.size()), changes_.data());
  }

  void sum_own_rows(const std::vector<Move>& moves) {
    cache_.begin_round();
    missing_.clear(), to_store_.assign(moves.size(), nullptr);
    std::vector<std::pair<const T*, T*>> copies;
    for (const Move& move : moves) lines_.push_back(cache_.use(move.position));
    for (std::size_t j = 0; j < moves.size(); ++j) {
      if (lines_[j]) continue;
      // Rows that ended at a bound seldom move again, so they displace none from the cache.
      const bool kept = moves[j].is_free || (cache_.holds_all() && rows_.cost > kStoreCost);
      const std::int32_t id = distinct[moves[j].position];
      T* room = kept ? cache_.claim(moves[j].position) : nullptr;
      if (room && shared_row(id)) {
        copies.push_back({shared_row(id), room}), lines_[j] = room;
      } else {
        missing_.push_back(id), to_store_[j] = room;
      }
    }
    const Index length = Index(changes_.size());
    const int copiers = team_.threads_for(double(copies.size()) * length, kStoreCost);
    team_.job.parallel_for(Index(copies.size()), copiers, [&](Index task, int) {
      const auto [whole, row] = copies[task];
      gather(whole, distinct, row), std::fill(row + distinct.size(), row + length, T(0));
    });
    if (missing_.empty()) return sum_stored_rows(team_, lines_, weights_, length, changes_.data());

    const Index step = task_rows(rows_, length, team_.size()) / W;
    const double entries = (missing_.size() + 0.1 * moves.size()) * length;
    const int threads = team_.threads_for(entries, rows_.cost);
    team_.job.parallel_for(ceil_div(lanes_.size(), step), threads, [&](Index task, int thread) {
      update_panels(task * step, std::min(step, lanes_.size() - task * step), team_.rooms[thread]);
    });
  }

  // The sum runs in the order of the moves, whichever rows are cached, so the cache changes no bit.
  void update_panels(Index begin, Index n_panels, Workspace<T>& room) {
    PanelGroup<T> group;
    for (; group.size < n_panels; ++group.size) {
      group.panels[group.size] = lanes_.get(begin + group.size, room.packers[group.size]);
    }
    std::fill_n(&changes_[begin * W], n_panels * W, 0.0);
    RowList missing{missing_.data(), 0, 0};
    for (Index first = 0; first < Index(lines_.size()); first += kTileRows) {
      T* const* to_store = &to_store_[first];
      const T* const* stored = &lines_[first];
      const Index count = std::min<Index>(kTileRows, Index(lines_.size()) - first);
      missing.first += missing.count, missing.count = 0;
      bool plain = true;
      for (Index r = 0; r < count; ++r) {
        missing.count += !stored[r], plain &= !stored[r] && !to_store[r];
      }
      group.for_tiles(formula_, rows_, missing, room, [&](int p, const Tile<T>& tile) {
        const Index at = (begin + p) * W;
        const auto add = [&](auto&& line) {
          add_weighted(&weights_[first], count, line, &changes_[at]);
        };
        if (plain) return add([&](Index r) { return tile.values[r]; });
        const T* lines[kTileRows];
        for (Index r = 0, computed = 0; r < count; ++r) {
          lines[r] = stored[r] ? stored[r] + at : tile.values[computed++];
          if (to_store[r]) std::copy_n(lines[r], W, to_store[r] + at);
        }
        add([&](Index r) { return prefetching(lines[r]); });
      });
    }
  }

  Team& team_;
  const Formula& formula_;
  const Rows<T>& rows_;
  SharedRows<T>& shared_;
  const bool alone_;

  bool sharing_;  // the shared rows are for this problem's kernel
  bool own_;      // the moves' rows come from `cache_` or are computed, not from the shared rows
  Index n_moves_;
  CollapsedRows<T> collapsed_;
  PanelSet<T> lanes_;
  RowCache<T> cache_;

  // The round. `missing_` lists the data rows of the moves that have no stored line.
  std::vector<std::int32_t> missing_;
  std::vector<T> weights_;
  std::vector<const T*> lines_;
  std::vector<T*> to_store_;
  std::vector<double> changes_;
};

}  // namespace gpusvm
