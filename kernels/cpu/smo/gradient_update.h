// Updates all of a problem's gradients from the coefficients that a round moved.
#pragma once

#include "cpu/smo/products.h"
#include "cpu/smo/selection.h"

namespace gpusvm {

// A change in the coefficient of a data row, given by its place among the problem's distinct rows.
struct Move {
  Index position;
  double change;
  bool is_free;
};

template <typename T>
class GradientUpdate {
 public:
  // Only a worker that is `alone` may change the shared cache.
  GradientUpdate(Team& team, const RoundPlan& plan, const Formula& formula,
                 const ConvertedRows<T>& rows, KernelCache<T>& shared, bool alone)
      : team_(team),
        plan_(plan),
        formula_(formula),
        rows_(rows),
        shared_(shared),
        alone_(alone),
        collapsed_(rows) {}

  std::vector<std::int32_t> distinct, position;  // the data rows, and each variable's among them

  void begin(const DualProblem& problem) {
    distinct_rows(problem.rows, distinct, position);
    cache_ = shared_.serves(problem.gamma, rows_) ? &shared_ : nullptr;
    packed_ = false;
  }

  // Where a distinct row is among the cache's members.
  std::int32_t member(Index place) const { return cache_ == &shared_ ? distinct[place] : place; }
  // The cached kernel values of a member, or null.
  const T* cached_row(Index member) const { return cache_ ? cache_->find(member) : nullptr; }

  // For a problem that needs all its rows at once. Cached, they also serve later calls.
  void cache_all() {
    const Index m = Index(distinct.size());
    if (may_change_shared() && 2 * m > rows_.matrix->n_rows && shared_.has_room_for(m)) {
      shared_.add(team_, list_of(distinct));
    }
  }

  // Notes entries that a working set is about to compute and no update would store.
  void charge_toward_full_cache(double entries) {
    if (may_change_shared()) shared_.charge_toward_full_cache(team_, entries);
  }

  // Settles which cache serves the next round, which moves up to `count` rows.
  void choose_cache(Index count, Index cache_bytes) {
    if (cache_ == &own_ || !uses_rows()) return;
    const Index m = Index(distinct.size());
    if (cache_ && shared_.beats(m)) {
      if (shared_.is_complete()) return;
      const bool worth_adding = shared_.size() || m >= plan_.shared_if_uses * rows_.matrix->n_rows;
      if (alone_ && plan_.caches_any_row && worth_adding) {
        if (shared_.has_room_for(count)) return;
        shared_ = {};
      }
    }
    cache_ = &own_;
    const Index spare = std::max<Index>(cache_bytes - shared_.bytes(), 0);
    own_.open(plan_, formula_, rows_, list_of(distinct), spare);
  }

  // Once a tenth of the rows have moved, the model is good enough to tell which others will: those
  // on the wrong side of their constraint's multiplier.
  void anticipate(const DualProblem& problem, const KktExtremes& found) {
    if (!may_change_shared() || !shared_.can_grow() || !uses_rows()) return;
    if (10 * shared_.size() < Index(distinct.size())) return;
    double sums[2] = {}, counts[2] = {}, levels[2];
    for (Index i = 0; i < problem.size(); ++i) {
      if (problem.is_free(i))
        sums[problem.group(i)] += problem.gradient[i], ++counts[problem.group(i)];
    }
    for (int g = 0; g < 2; ++g) {
      levels[g] = counts[g] ? sums[g] / counts[g] : (found.least[g] + found.most[g]) / 2;
    }
    Index wanted = 0;
    for (Index i = 0; i < problem.size(); ++i) {
      const bool rises = problem.gradient[i] < levels[problem.group(i)];
      const double limit = rises ? problem.upper[i] : problem.lower[i];
      wanted += problem.coef[i] != limit && !shared_.find(problem.rows[i]);
    }
    shared_.expect(team_, wanted);
  }

  void apply(const DualProblem& problem, const std::vector<Move>& moves) {
    uses_rows() ? sum_rows(moves) : sum_directly(moves);
    const Index n = problem.size();
    if (cache_ == &shared_ && uses_rows()) {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[problem.rows[i]];
    } else if (n == Index(distinct.size())) {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[i];
    } else {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[position[i]];
    }
  }

 private:
  static constexpr int W = kWidth<T>;

  bool may_change_shared() const { return alone_ && cache_ == &shared_; }

  bool uses_rows() const { return !plan_.collapse && formula_.kind != kPrecomputed; }

  void sum_directly(const std::vector<Move>& moves) {
    std::vector<double> weights;
    absent_.clear(), changes_.resize(distinct.size());
    for (const Move& move : moves) {
      absent_.push_back(distinct[move.position]), weights.push_back(move.change);
    }
    if (formula_.kind == kPrecomputed) {
      return look_up_product(
          team_, *rows_.matrix,
          {list_of(distinct), list_of(absent_), weights.data(), 0, changes_.data()});
    }
    collapsed_.assign(list_of(absent_), [&](Index j) { return weights[j]; });
    collapsed_.products(team_.job, team_.threads_for(8.0 * distinct.size(), rows_.cost),
                        list_of(distinct), changes_.data());
  }

  void sum_rows(const std::vector<Move>& moves) {
    // Once its own rows keep displacing each other, a problem makes do with those that it has.
    if (!cache_->is_complete() && (cache_ == &shared_ || own_.has_room_for(0))) {
      // Rows that ended at a bound seldom move again, so where room is short they displace none.
      const bool any = cache_ == &shared_ || (plan_.caches_any_row && cache_->holds_all());
      wanted_.clear();
      for (const Move& move : moves) {
        if (any || move.is_free) wanted_.push_back(member(move.position));
      }
      cache_->add(team_, list_of(wanted_).part(0, cache_->capacity()));
    }
    weights_.clear(), lines_.clear(), absent_.clear();
    for (const Move& move : moves) {
      weights_.push_back(T(move.change)), lines_.push_back(cache_->find(member(move.position)));
      if (!lines_.back()) absent_.push_back(distinct[move.position]);
    }
    const Index length = cache_->length();
    changes_.resize(length);
    if (absent_.empty()) return sum_stored_rows(team_, lines_, weights_, length, changes_.data());

    if (!packed_) lanes_.assign(rows_, list_of(distinct), team_.job, team_.size());
    packed_ = true;
    const Index step = task_rows(rows_, length, team_.size()) / W;
    const int threads =
        team_.threads_for((absent_.size() + 0.1 * moves.size()) * length, rows_.cost);
    team_.job.parallel_for(ceil_div(lanes_.size(), step), threads, [&](Index task, int thread) {
      sum_panels(task * step, std::min(step, lanes_.size() - task * step), team_.rooms[thread]);
    });
  }

  // The sum runs in the order of the moves, whichever rows are cached, so the cache changes no bit.
  void sum_panels(Index begin, Index n_panels, Workspace<T>& room) {
    PanelGroup<T> group;
    for (; group.size < n_panels; ++group.size) {
      group.panels[group.size] = lanes_.get(begin + group.size, room.packers[group.size]);
    }
    std::fill_n(&changes_[begin * W], n_panels * W, 0.0);
    RowList absent{absent_.data(), 0, 0};
    for (Index first = 0; first < Index(lines_.size()); first += kTileRows) {
      const T* const* cached = &lines_[first];
      const Index count = std::min<Index>(kTileRows, Index(lines_.size()) - first);
      absent.first += absent.count, absent.count = std::count(cached, cached + count, nullptr);
      group.for_tiles(formula_, rows_, absent, room, [&](int p, const Tile<T>& tile) {
        const Index at = (begin + p) * W;
        const auto add = [&](auto&& line) {
          add_weighted(&weights_[first], count, line, &changes_[at]);
        };
        if (absent.count == count) return add([&](Index r) { return tile.values[r]; });
        const T* lines[kTileRows];
        for (Index r = 0, computed = 0; r < count; ++r) {
          lines[r] = cached[r] ? cached[r] + at : tile.values[computed++];
        }
        add([&](Index r) { return prefetching(lines[r]); });
      });
    }
  }

  Team& team_;
  const RoundPlan& plan_;
  const Formula& formula_;
  const ConvertedRows<T>& rows_;
  KernelCache<T>&shared_, own_;
  KernelCache<T>* cache_;  // one of those two, or null
  const bool alone_;
  CollapsedRows<T> collapsed_;
  PanelSet<T> lanes_;  // the distinct rows, once `packed_`
  bool packed_;

  // The round. `absent_` lists the data rows of the moves that have no cached line.
  std::vector<std::int32_t> wanted_, absent_;
  std::vector<T> weights_;
  std::vector<const T*> lines_;
  std::vector<double> changes_;
};

}  // namespace gpusvm
