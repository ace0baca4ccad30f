// Rounds of two-level SMO: select a working set, solve it, update every gradient.
#pragma once

#include <numeric>

#include "lone_row.h"
#include "products.h"
#include "selection.h"
#include "subproblem.h"

namespace gpusvm {

// Problems up to this size are one working set, unless their kernel values are dear.
constexpr Index kWhole = 2048;

// Works on one problem at a time, and keeps its buffers for the next.
template <typename T>
class Rounds {
 public:
  // Only a lone worker may add to the shared rows.
  Rounds(Job& job, int threads, Formula formula, const Rows<T>& rows, SharedRows<T>& shared,
         bool alone)
      : team_(job, threads),
        formula_(formula),
        rows_(rows),
        shared_(shared),
        alone_(alone),
        // A lone kernel row is cheap only while the set's packed rows stay in cache.
        lone_rows_(rows.narrow && rows.cost <= kNarrowCost),
        collapsed_(rows) {
    // Under a dot-product kernel, the number of monomials; each constraint adds one.
    const int degree = collapses() ? 1 : formula.kind == kPoly ? formula.degree : 100;
    const double terms = rows.n_features + (formula.coef0 != 0 && !collapses());
    double rank = degree < 100 ? 1 : kWhole;
    for (int i = 0; i < degree && rank < kWhole; ++i) rank *= (terms + i) / (i + 1);
    subproblem_.rank = rank + 2;
  }

  // Returns the number of pair steps taken.
  Index advance(const Problem& problem, bool shrinking, Index cache_bytes) {
    Violation found = violation(problem);
    if (!(found.gap() > problem.tol) || problem.max_steps <= 0) return 0;
    begin(problem);
    const Index n = problem.size(), m = Index(distinct_.size());
    // Dropping variables would lose rows that are dear to compute and, being short, cheap to read.
    if (rows_.cost > 4 * kNarrowCost && m <= 4096) shrinking = false;
    Index steps = 0;
    for (double work = 0; work < kWorkPerCall && !team_.job.stopped();) {
      if (!whole_) {
        working_.renew(problem, found, lone_rows_ ? kSet : kWideSet);
        if (shrinking && work > kShrinkCost * n + 1e8 && working_.unsettled < 0.5 * n) break;
        choose_rows(cache_bytes);
      }
      load_subproblem(problem, found);
      if (!whole_ || !steps) load_set_rows();
      // Gradients in T drift, so even a whole problem returns now and then for exact ones.
      const double share = whole_ ? (sizeof(T) == 4 ? 1e-4 : 1e-9) : 0.1;
      const double target = std::max(0.95 * problem.tol, share * found.gap());
      const Index size = subproblem_.ends[1];
      const Index allowed = std::min(problem.max_steps - steps, 1000 * size);
      const Index taken = subproblem_.solve(team_.job, target, (whole_ ? 100 : 8) * size, allowed,
                                            [&](Index i) { return set_row(i); });
      update_gradients(problem);
      steps += taken;
      const double n_rows = whole_ ? 0.0 : collapses() ? 16.0 : moved_.size();
      work += n_rows * m * (rows_.cost + kEpilogueCost) + 20.0 * taken * size + 100.0 * n;
      found = violation(problem);
      if (moved_.empty() || steps >= problem.max_steps || !(found.gap() > problem.tol)) break;
    }
    return steps;
  }

 private:
  static constexpr int W = kWidth<T>;
  // Work is counted in multiply-adds, and an entry's cost in features.
  static constexpr double kWorkPerCall = 1e12;
  static constexpr double kShrinkCost = 3e4;  // for the caller to drop variables, each
  // Working sets: dear entries make a large one's own kernel values a large part of a round.
  static constexpr Index kSet = 1024, kWideSet = 384;

  // Where the moved variables' kernel rows come from.
  enum Origin { kUndecided, kShared, kOwn };

  void begin(const Problem& problem) {
    formula_.gamma = problem.gamma;
    distinct_rows(problem.rows, distinct_, position_);
    working_.reset(problem.size());
    whole_ = is_one_set(problem), origin_ = kUndecided, n_moves_ = 0;
    sharing_ = shared_.serves(problem.gamma, rows_);
    // The rows of a small part of the data are not worth their whole length.
    adding_ = sharing_ && alone_ && !collapses() && rows_.cost > kStoreCost &&
              (!shared_.is_empty() || 5 * Index(distinct_.size()) >= rows_.matrix->n_rows);
  }

  bool is_one_set(const Problem& problem) const {
    const Index n = problem.size();
    return n <= kWhole && (lone_rows_ || rows_.sparse || distinct_.size() <= 2 * kWideSet);
  }

  void choose_rows(Index cache_bytes) {
    const Index m = Index(distinct_.size());
    if (origin_ == kOwn) return;
    // A small problem that keeps returning to its rows is better off with short copies.
    const Index spare = std::max<Index>(cache_bytes - shared_.bytes(), 0);
    const bool copies =
        2 * m < rows_.matrix->n_rows && n_moves_ > m && m * m * Index(sizeof(T)) < 2 * spare;
    if (sharing_ && !collapses() && !copies && shared_.beats(m) &&
        (shared_.is_complete() || (adding_ && shared_.make_sure_of(kSet)))) {
      origin_ = kShared;
      return;
    }
    origin_ = kOwn;
    if (!collapses()) lanes_.assign(rows_, list_of(distinct_), team_.job, team_.size());
    const bool stores = !collapses() && rows_.cost > kNarrowCost;
    cache_.reset(list_of(distinct_), stores ? spare : 0);
  }

  bool collapses() const { return formula_.kind == kLinear; }

  T self_kernel(Index row) const {
    using V = Vec<T>;
    const V gamma(T(formula_.gamma)), coef0(T(formula_.coef0));
    T value = 1;
    switch (formula_.kind) {
      case kLinear:
        return rows_.norms[row];
      case kPoly:
        return polynomial(V(rows_.norms[row]), gamma, coef0, formula_.degree).get(0);
      case kSigmoid:
        return sigmoid<VectorMath>(V(rows_.norms[row]), gamma, coef0).get(0);
      case kPrecomputed:
        rows_.matrix->typed(
            [&](auto* entries) { value = T(entries[row * (rows_.n_features + 1)]); });
    }
    return value;
  }

  void load_subproblem(const Problem& problem, const Violation& found) {
    // In order, so that variables of one row are neighbours; -1 pads each group to whole vectors.
    if (whole_) {
      sorted_.resize(problem.size()), std::iota(sorted_.begin(), sorted_.end(), 0);
    } else {
      sorted_ = working_.members, std::sort(sorted_.begin(), sorted_.end());
    }
    variables_.clear();
    for (int g = 0; g < 2; ++g) {
      for (const std::int32_t i : sorted_) {
        if (problem.group(i) == g) variables_.push_back(i);
      }
      subproblem_.ends[g] = round_up(Index(variables_.size()), kLanes<T>);
      variables_.resize(subproblem_.ends[g], -1);
    }
    const Index size = Index(variables_.size());
    subproblem_.resize(size), set_ids_.resize(size);
    subproblem_.unit = found.gap();
    for (Index k = 0; k < size; ++k) {
      const Index i = variables_[k];
      set_ids_[k] = std::int32_t(problem.rows[std::max<Index>(i, 0)]);
      if (i < 0) continue;
      const int g = problem.group(i);
      const double middle = (found.least[g] + found.most[g]) / 2;
      if (!std::isfinite(middle)) {  // every variable of this sign is at the same bound
        subproblem_.coef[k] = subproblem_.lower[k] = subproblem_.upper[k] = problem.coef[i];
        continue;
      }
      subproblem_.coef[k] = problem.coef[i];
      subproblem_.lower[k] = problem.lower[i], subproblem_.upper[k] = problem.upper[i];
      const double scaled = (problem.gradient[i] - middle) / subproblem_.unit;
      subproblem_.gradient[k] = T(std::clamp(scaled, -1e15, 1e15));
      subproblem_.diagonal[k] = self_kernel(set_ids_[k]);
    }
  }

  // Readies the kernel values within the working set. Those that are stored, or cheap, wait for
  // their first use.
  void load_set_rows() {
    const Index size = Index(variables_.size());
    set_rows_.reset(list_of(set_ids_));
    if (lone_rows_) return set_lanes_.assign(rows_, list_of(set_ids_), team_.job, team_.size());

    // A whole problem needs all its rows. They are better shared if some are, or repeat.
    const Index m = Index(distinct_.size());
    if (whole_ && sharing_ && alone_ && 2 * m > rows_.matrix->n_rows &&
        (!shared_.is_empty() || size >= 2 * m) && shared_.make_sure_of(m)) {
      shared_.add(team_, list_of(distinct_));
    }
    const auto list_missing = [&] {
      missing_.clear();
      for (Index k = 0; k < size; ++k) {
        if (variables_[k] >= 0 && !stored_row(k).values) missing_.push_back(std::int32_t(k));
      }
    };
    set_positions_.resize(size);
    for (Index k = 0; k < size; ++k) set_positions_[k] = position_[std::max(variables_[k], 0)];
    list_missing();
    if (sharing_ && alone_ && collapses() && !missing_.empty()) {
      shared_.rent(team_, 0.6 * missing_.size() * size), list_missing();
    }
    if (missing_.empty()) return;
    for (Index k = 0; rows_.cost > 640 && k < size; ++k) {
      if (variables_[k] >= 0 && stored_row(k).values) set_row(k);
    }
    set_rows_.fill(team_, formula_, rows_, list_of(missing_));
  }

  // A member's row in either store, and the other members' places in it.
  struct StoredRow {
    const T* values;
    const std::vector<std::int32_t>& places;
  };
  StoredRow stored_row(Index k) const {
    const T* own = origin_ == kOwn ? cache_.find(set_positions_[k]) : nullptr;
    if (own) return {own, set_positions_};
    return {sharing_ ? shared_.find(set_ids_[k]) : nullptr, set_ids_};
  }

  GPUSVM_INLINE const T* set_row(Index k) {
    const T* found = set_rows_.find(k);
    return found ? found : new_set_row(k);
  }

  const T* new_set_row(Index k) {
    T* __restrict row = set_rows_.claim(k);
    if (formula_.kind == kPrecomputed) {
      const Index first = set_ids_[k] * rows_.n_features;
      rows_.matrix->typed([&](auto* entries) { gather(entries + first, set_ids_, row); });
    } else if (lone_rows_) {
      kernel_row(formula_, set_lanes_, 0, set_lanes_.size(), rows_, set_ids_[k], row);
    } else {
      const StoredRow stored = stored_row(k);
      gather(stored.values, stored.places, row);
    }
    return row;
  }

  // Takes over the subproblem's coefficients.
  void update_gradients(const Problem& problem) {
    moved_.clear();
    for (std::size_t k = 0; k < variables_.size(); ++k) {
      const Index i = variables_[k];
      if (i < 0 || subproblem_.coef[k] == problem.coef[i]) continue;
      const double change = subproblem_.coef[k] - problem.coef[i];
      problem.coef[i] = subproblem_.coef[k];
      moved_.push_back({position_[i], Index(k), change, problem.is_free(i)});
    }
    if (whole_) return update_from_set_rows(problem);
    if (problem.size() > Index(distinct_.size())) merge_moves();

    weights_.clear(), missing_.clear();
    for (const Move& move : moved_) {
      weights_.push_back(T(move.change)), missing_.push_back(distinct_[move.position]);
    }

    const Index n = problem.size();
    changes_.resize(round_up(origin_ == kShared ? rows_.matrix->n_rows : distinct_.size(), W));
    if (origin_ == kShared) {
      sum_shared_rows();
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[problem.rows[i]];
      return;
    }
    collapses() ? sum_collapsed() : sum_own_rows();
    if (n == Index(distinct_.size())) {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[i];
    } else {
      for (Index i = 0; i < n; ++i) problem.gradient[i] += changes_[position_[i]];
    }
  }

  void sum_collapsed() {
    collapsed_.assign(list_of(missing_), [&](Index j) { return moved_[j].change; });
    collapsed_.products(team_.job, team_.threads_for(8.0 * distinct_.size(), rows_.cost),
                        list_of(distinct_), changes_.data());
  }

  void sum_shared_rows() {
    n_moves_ += Index(missing_.size());
    if (!shared_.is_complete()) shared_.add(team_, list_of(missing_));
    lines_.clear();
    for (const std::int32_t row : missing_) lines_.push_back(shared_.find(row));
    sum_stored_rows(team_, lines_, weights_, Index(changes_.size()), changes_.data());
  }

  void sum_own_rows() {
    cache_.begin_round();
    lines_.clear(), missing_.clear();
    std::vector<Index> copied;
    for (const Move& move : moved_) lines_.push_back(cache_.use(move.position));
    for (std::size_t j = 0; j < moved_.size(); ++j) {
      if (lines_[j]) continue;
      // Rows that ended at a bound seldom move again, so they displace none from the cache.
      Move& move = moved_[j];
      move.to_store = move.is_free || (cache_.holds_all() && rows_.cost > kStoreCost)
                          ? cache_.claim(move.position)
                          : nullptr;
      if (move.to_store && sharing_ && shared_.find(distinct_[move.position])) {
        copied.push_back(j), lines_[j] = move.to_store;
      } else {
        missing_.push_back(distinct_[move.position]);
      }
    }
    const Index length = Index(changes_.size());
    team_.job.parallel_for(Index(copied.size()),
                           team_.threads_for(double(copied.size()) * length, kStoreCost),
                           [&](Index task, int) {
                             Move& move = moved_[copied[task]];
                             T* row = std::exchange(move.to_store, nullptr);
                             gather(shared_.find(distinct_[move.position]), distinct_, row);
                             std::fill(row + distinct_.size(), row + length, T(0));
                           });
    if (missing_.empty()) return sum_stored_rows(team_, lines_, weights_, length, changes_.data());

    const Index step = task_rows(rows_, length, team_.size()) / W;
    const int threads =
        team_.threads_for((missing_.size() + 0.1 * moved_.size()) * length, rows_.cost);
    team_.job.parallel_for(ceil_div(lanes_.size(), step), threads, [&](Index task, int thread) {
      update_panels(task * step, std::min(step, lanes_.size() - task * step), team_.rooms[thread]);
    });
  }

  // The sum runs in the order of `moved_`, whichever rows are cached, so the cache changes no bit.
  void update_panels(Index begin, Index n_panels, Workspace<T>& room) {
    PanelGroup<T> group;
    for (; group.size < n_panels; ++group.size) {
      group.panels[group.size] = lanes_.get(begin + group.size, room.packers[group.size]);
    }
    std::fill_n(&changes_[begin * W], n_panels * W, 0.0);
    RowList missing{missing_.data(), 0, 0};
    for (Index first = 0; first < Index(moved_.size()); first += kTileRows) {
      const Move* moves = &moved_[first];
      const T* const* stored = &lines_[first];
      const Index count = std::min<Index>(kTileRows, Index(moved_.size()) - first);
      missing.first += missing.count, missing.count = 0;
      bool plain = true;
      for (Index r = 0; r < count; ++r) {
        missing.count += !stored[r], plain &= !stored[r] && !moves[r].to_store;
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
          if (moves[r].to_store) std::copy_n(lines[r], W, moves[r].to_store + at);
        }
        add([&](Index r) { return prefetching(lines[r]); });
      });
    }
  }

  // The two variables of one row need its kernel values only once.
  void merge_moves() {
    std::stable_sort(moved_.begin(), moved_.end(),
                     [](auto& a, auto& b) { return a.position < b.position; });
    std::size_t count = 0;
    for (const Move& move : moved_) {
      if (count && moved_[count - 1].position == move.position) {
        moved_[count - 1].change += move.change, moved_[count - 1].is_free |= move.is_free;
      } else {
        moved_[count++] = move;
      }
    }
    moved_.resize(count);
  }

  void update_from_set_rows(const Problem& problem) {
    const Index size = Index(variables_.size());
    changes_.assign(size, 0);
    std::vector<double> weights;
    lines_.clear();
    for (const Move& move : moved_) {
      lines_.push_back(set_rows_.find(move.member)), weights.push_back(move.change);
    }
    add_rows(lines_, weights, size, changes_.data());
    for (Index k = 0; k < size; ++k) {
      if (variables_[k] >= 0) problem.gradient[variables_[k]] += changes_[k];
    }
  }

  struct Move {
    Index position, member;  // among the distinct rows, and in the working set
    double change;
    bool is_free;
    T* to_store = nullptr;
  };

  Team team_;
  Formula formula_;
  const Rows<T>& rows_;
  SharedRows<T>& shared_;
  const bool alone_, lone_rows_;
  CollapsedRows<T> collapsed_;

  // The problem.
  std::vector<std::int32_t> distinct_, position_;
  PanelSet<T> lanes_;
  RowCache<T> cache_;
  Origin origin_;
  Index n_moves_;
  bool whole_, sharing_, adding_;

  // The round.
  WorkingSet working_;
  Subproblem<T> subproblem_;
  std::vector<std::int32_t> sorted_, variables_, set_ids_, set_positions_, missing_;
  PanelSet<T> set_lanes_;
  RowCache<T> set_rows_;
  std::vector<Move> moved_;
  std::vector<T> weights_;
  std::vector<const T*> lines_;
  std::vector<double> changes_;
};

}  // namespace gpusvm
