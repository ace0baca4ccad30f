// Rounds of two-level SMO: select a working set, solve it, update every gradient.
#pragma once

#include <numeric>

#include "products.h"
#include "row_cache.h"
#include "selection.h"
#include "subproblem.h"

namespace gpusvm {

// Problems up to this size are one working set.
constexpr Index kWhole = 2048;

// Works on one problem at a time, and keeps its buffers for the next.
template <typename T>
class Rounds {
 public:
  Rounds(Job& job, Formula formula, const Rows<T>& rows, Index row_cost, int threads)
      : job_(job),
        formula_(formula),
        rows_(rows),
        row_cost_(row_cost),
        rooms_(threads),
        collapsed_(rows) {}

  // Returns the number of pair steps taken.
  Index advance(const Problem& problem, bool shrinking, Index cache_bytes) {
    Violation found = violation(problem);
    if (!(found.gap() > problem.tol) || problem.max_steps <= 0) return 0;
    begin(problem, cache_bytes);
    const Index n = problem.size();
    // Dropping variables would lose rows that are dear to compute and, being short, cheap to read.
    if (row_cost_ > 4 * kNarrowCost && distinct_.size() <= 4096) shrinking = false;
    Index steps = 0;
    for (double work = 0; work < kWorkPerCall && !job_.stopped();) {
      if (!whole_) {
        working_.renew(problem, found, set_size_);
        if (shrinking && work > kShrinkCost * n + 1e8 && working_.unsettled < 0.5 * n) break;
      }
      load_subproblem(problem, found);
      // Gradients in T drift, so even a whole problem returns now and then for exact ones.
      const double share = whole_ ? (sizeof(T) == 4 ? 1e-4 : 1e-9) : 0.1;
      const double target = std::max(0.95 * problem.tol, share * found.gap());
      const Index size = subproblem_.ends[1];
      const Index allowed = std::min(problem.max_steps - steps, (whole_ ? 100 : 8) * size);
      const Index taken = subproblem_.solve(target, allowed, [&](Index i) { return set_row(i); });
      update_gradients(problem);
      steps += taken;
      work += (whole_        ? 0.0
               : collapses() ? 16.0
                             : moved_.size()) *
                  distinct_.size() * (row_cost_ + kEpilogueCost) +
              20.0 * taken * size + 100.0 * n;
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
  static constexpr Index kNarrowCost = 64;
  // Working sets: dear entries make a large one's own kernel values a large part of a round.
  static constexpr Index kSet = 1024, kWideSet = 384;

  void begin(const Problem& problem, Index cache_bytes) {
    const Index n = problem.size();
    formula_.gamma = problem.gamma;
    distinct_rows(problem.rows, distinct_, position_);
    const Index m = Index(distinct_.size());
    // A lone kernel row is cheap only while the set's packed rows stay in cache.
    lone_rows_ = rows_.narrow && row_cost_ <= kNarrowCost;
    whole_ = n <= (lone_rows_ || rows_.sparse ? kWhole : 2 * kWideSet);
    const bool by_rows = !whole_ && !collapses();
    if (by_rows) lanes_.assign(rows_, {distinct_.data(), 0, m}, job_, int(rooms_.size()));
    set_size_ = lone_rows_ ? kSet : kWideSet;
    working_.reset(n);
    if (whole_)
      working_.members.resize(n), std::iota(working_.members.begin(), working_.members.end(), 0);
    // Reading a stored row costs as much as computing one of a few dozen features.
    cache_.reset(m, round_up(m, W), by_rows && row_cost_ > kNarrowCost ? cache_bytes : 0);
    changes_.resize(round_up(m, W));
    first_round_ = true;
  }

  bool collapses() const { return formula_.kind == kLinear; }

  int threads_for(double entries) const {
    return std::min(int(rooms_.size()), gpusvm::threads_for(entries, row_cost_));
  }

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
    sorted_ = working_.members;
    if (!whole_) std::sort(sorted_.begin(), sorted_.end());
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
    if (first_round_ || !whole_) load_set_rows();
    first_round_ = false;
  }

  // Readies the kernel values within the working set: on first use, or else all at once.
  void load_set_rows() {
    const Index size = Index(variables_.size());
    set_lanes_.assign(rows_, {set_ids_.data(), 0, size}, job_, int(rooms_.size()));
    const Index length = set_lanes_.size() * W;
    next_set_row_ = set_values_.reserve(size * length);
    set_rows_.assign(size, nullptr);
    if (lone_rows_) return;

    cache_.begin_round();
    missing_ids_.clear(), missing_rows_.clear();
    for (Index k = 0; k < size; ++k) {
      if (variables_[k] < 0) continue;
      T* row = set_rows_[k] = set_values_.data() + k * length;
      if (const T* stored = cache_.find(position_[variables_[k]])) {
        for (Index l = 0; l < size; ++l) row[l] = stored[position_[std::max(variables_[l], 0)]];
      } else {
        missing_ids_.push_back(set_ids_[k]), missing_rows_.push_back(row);
      }
    }
    const RowList missing{missing_ids_.data(), 0, Index(missing_ids_.size())};
    if (!missing.count) return;
    job_.parallel_for(set_lanes_.size(), threads_for(double(missing.count) * size),
                      [&](Index p, int thread) {
                        Workspace<T>& room = rooms_[thread];
                        const Panel<T> panel = set_lanes_.get(p, room.packers[0]);
                        for (Index first = 0; first < missing.count; first += kTileRows) {
                          const RowList ids = missing.part(first, kTileRows);
                          kernel_tile(formula_, panel, rows_, ids, room.tile.values[0]);
                          for (Index r = 0; r < ids.count; ++r) {
                            std::copy_n(room.tile.values[r], W, missing_rows_[first + r] + p * W);
                          }
                        }
                      });
  }

  const T* set_row(Index k) {
    if (set_rows_[k]) return set_rows_[k];
    T* row = set_rows_[k] = next_set_row_;
    next_set_row_ += set_lanes_.size() * W;
    Workspace<T>& room = rooms_[0];
    for (Index p = 0; p < set_lanes_.size(); ++p) {
      kernel_tile(formula_, set_lanes_.get(p, room.packers[0]), rows_, {set_ids_.data(), k, 1},
                  row + p * W);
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

    collapses() ? sum_collapsed() : sum_kernel_rows();
    if (problem.size() == Index(distinct_.size())) {
      for (Index i = 0; i < problem.size(); ++i) problem.gradient[i] += changes_[i];
    } else {
      for (Index i = 0; i < problem.size(); ++i) problem.gradient[i] += changes_[position_[i]];
    }
  }

  void sum_collapsed() {
    missing_ids_.clear();
    for (const Move& move : moved_) missing_ids_.push_back(distinct_[move.position]);
    collapsed_.assign({missing_ids_.data(), 0, Index(moved_.size())},
                      [&](Index j) { return moved_[j].change; });
    const RowList all{distinct_.data(), 0, Index(distinct_.size())};
    collapsed_.products(job_, threads_for(8.0 * all.count), all, changes_.data());
  }

  void sum_kernel_rows() {
    // Rows that ended at a bound seldom move again, so they displace none from the cache.
    weights_.clear(), missing_ids_.clear();
    cache_.begin_round();
    for (Move& move : moved_) move.stored = cache_.find(move.position);
    for (Move& move : moved_) {
      weights_.push_back(T(move.change));
      if (move.stored) continue;
      missing_ids_.push_back(distinct_[move.position]);
      move.to_store = move.is_free || cache_.holds_all() ? cache_.claim(move.position) : nullptr;
    }

    const Index step =
        std::clamp<Index>(lanes_.size() / (4 * Index(rooms_.size())), 1, group_rows(rows_) / W);
    const double entries = (missing_ids_.size() + 0.1 * moved_.size()) * changes_.size();
    job_.parallel_for(
        ceil_div(lanes_.size(), step), threads_for(entries), [&](Index task, int thread) {
          update_panels(task * step, std::min(lanes_.size(), (task + 1) * step), rooms_[thread]);
        });
  }

  // The sum runs in the order of `moved_`, whichever rows are cached, so the cache changes no bit.
  void update_panels(Index begin, Index end, Workspace<T>& room) {
    Panel<T> panels[kGroup];
    for (Index p = begin; p < end && !missing_ids_.empty(); ++p) {
      panels[p - begin] = lanes_.get(p, room.packers[p - begin]);
    }
    std::fill(&changes_[begin * W], &changes_[begin * W] + (end - begin) * W, 0.0);
    RowList missing{missing_ids_.data(), 0, 0};
    for (Index first = 0; first < Index(moved_.size()); first += kTileRows) {
      const Move* moves = &moved_[first];
      const Index count = std::min<Index>(kTileRows, Index(moved_.size()) - first);
      missing.first += missing.count, missing.count = 0;
      bool plain = true;
      for (Index r = 0; r < count; ++r) {
        missing.count += !moves[r].stored, plain &= !moves[r].stored && !moves[r].to_store;
      }
      for (Index p = begin; p < end; ++p) {
        if (missing.count)
          kernel_tile(formula_, panels[p - begin], rows_, missing, room.tile.values[0]);
        const T* lines[kTileRows];
        for (Index r = 0, computed = 0; !plain && r < count; ++r) {
          lines[r] = moves[r].stored ? moves[r].stored + p * W : room.tile.values[computed++];
          if (moves[r].to_store) std::copy_n(lines[r], W, moves[r].to_store + p * W);
        }
        if (plain) {
          add_weighted(
              &weights_[first], count, [&](Index r) { return room.tile.values[r]; },
              &changes_[p * W]);
        } else {
          add_weighted(
              &weights_[first], count, [&](Index r) { return lines[r]; }, &changes_[p * W]);
        }
      }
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
    for (const Move& move : moved_) {
      const T* __restrict row = set_rows_[move.member];
      double* __restrict sums = changes_.data();
      for (Index k = 0; k < size; ++k) sums[k] += move.change * row[k];
    }
    for (Index k = 0; k < size; ++k) {
      if (variables_[k] >= 0) problem.gradient[variables_[k]] += changes_[k];
    }
  }

  struct Move {
    Index position, member;  // among the distinct rows, and in the working set
    double change;
    bool is_free;
    const T* stored = nullptr;
    T* to_store = nullptr;
  };

  Job& job_;
  Formula formula_;
  const Rows<T>& rows_;
  const Index row_cost_;
  std::vector<Workspaces> rooms_;
  CollapsedRows<T> collapsed_;

  // The problem.
  std::vector<std::int32_t> distinct_, position_;
  PanelSet<T> lanes_;
  RowCache<T> cache_;
  bool whole_, lone_rows_, first_round_;
  Index set_size_;

  // The round.
  WorkingSet working_;
  Subproblem<T> subproblem_;
  std::vector<std::int32_t> sorted_, variables_, set_ids_, missing_ids_;
  PanelSet<T> set_lanes_;
  Buffer<T> set_values_;
  T* next_set_row_;
  std::vector<T*> set_rows_, missing_rows_;
  std::vector<Move> moved_;
  std::vector<T> weights_;
  std::vector<double> changes_;
};

// Problems go to separate threads while there are enough of like size; the others, largest first,
// get all threads each. The bits are the same either way.
template <typename T>
void advance_all(Job& job, const Formula& formula, const Rows<T>& rows, Index row_cost,
                 const std::vector<Problem>& problems, bool shrinking, Index cache_bytes,
                 Index* steps) {
  std::vector<Index> order(problems.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return problems[a].size() > problems[b].size(); });
  const auto cost = [&](Index p) {
    return problems[p].max_steps > 0 ? std::pow(problems[p].size(), 2.0) : 0.0;
  };
  double remaining = 0;
  for (const Index p : order) remaining += cost(p);
  const int threads = threads_for(remaining, row_cost);

  std::size_t next = 0;
  if (threads > 1) {
    Rounds<T> rounds(job, formula, rows, row_cost, threads);
    for (; next < order.size() && problems[order[next]].size() > kWhole; ++next) {
      const Index p = order[next];
      if (cost(p) * threads < 0.8 * remaining) break;
      steps[p] = rounds.advance(problems[p], shrinking, cache_bytes);
      remaining -= cost(p);
    }
  }
  const Index count = Index(order.size() - next);
  std::vector<std::unique_ptr<Rounds<T>>> workers(threads);
  job.parallel_for(count, threads, [&](Index task, int thread) {
    if (!workers[thread])
      workers[thread] =
          std::make_unique<Rounds<T>>(job, formula, rows, row_cost, count == 1 ? threads : 1);
    const Index p = order[next + task];
    steps[p] = workers[thread]->advance(problems[p], shrinking,
                                        cache_bytes / std::min<Index>(threads, count));
  });
}

}  // namespace gpusvm
