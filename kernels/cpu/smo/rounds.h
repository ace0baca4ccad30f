// Rounds of two-level SMO: select a working set, solve it, update every gradient.
#pragma once

#include <numeric>

#include "cpu/smo/gradient_update.h"
#include "cpu/smo/subproblem.h"
#include "cpu/tiles/single_row.h"

namespace gpusvm {

// Works on one problem at a time, and keeps its buffers for the next.
template <typename T>
class Rounds {
 public:
  Rounds(Job& job, int threads, const RoundPlan& plan, Formula formula,
         const ConvertedRows<T>& rows, KernelCache<T>& shared, bool alone)
      : team_(job, threads),
        plan_(plan),
        formula_(formula),
        rows_(rows),
        update_(team_, plan, formula_, rows, shared, alone) {}

  // Returns the number of pair steps taken.
  Index advance(const DualProblem& problem, Index cache_bytes) {
    KktExtremes found = find_extremes(problem);
    if (!(found.gap() > problem.tol) || problem.max_steps <= 0) return 0;
    formula_.gamma = problem.gamma;
    update_.begin(problem), working_.reset(problem.size());
    const Index n = problem.size(), m = Index(update_.distinct.size());
    whole_ = n <= plan_.whole_variables && m <= plan_.whole_rows;
    const double shrink_work =
        m > plan_.shrink_rows ? plan_.shrink_work + plan_.shrink_variable_work * n : kWorkPerCall;
    Index steps = 0;
    bool loaded = false;
    for (double work = 0; work < kWorkPerCall && !team_.job.stopped();) {
      const Index n_free = whole_ ? 0 : problem.count_free();
      whole_ |= n_free > plan_.whole_free_share * n && n * n * sizeof(T) <= plan_.whole_bytes;
      if (!whole_) {
        const Index grown = std::min<Index>(plan_.set_free_share * n_free, plan_.largest_set);
        const Index size = std::max(plan_.working_set, grown);
        working_.renew(problem, found, size);
        if (work > shrink_work && working_.unsettled < plan_.shrink_share * n) break;
        update_.choose_cache(size, cache_bytes);
        update_.anticipate(problem, found);
      }
      load_subproblem(problem, found);
      if (!loaded) load_set_rows();
      loaded = whole_;
      // Gradients in T drift, so even a whole problem returns now and then for exact ones.
      const double share = whole_ ? (sizeof(T) == 4 ? 1e-4 : 1e-9) : plan_.round_share;
      const double target = std::max(0.95 * problem.tol, share * found.gap());
      const Index size = subproblem_.ends[1];
      const Index allowed = std::min(problem.max_steps - steps, 1000 * size);
      subproblem_.earlier_steps = steps, subproblem_.slow_from = 4 * m + 200;
      const Index taken = subproblem_.solve(team_.job, plan_, target, (whole_ ? 100 : 8) * size,
                                            allowed, [&](Index i) { return set_row(i); });
      update_gradients(problem);
      steps += taken;
      const double n_rows = whole_ ? 0.0 : plan_.collapse ? 16.0 : moved_.size();
      work += n_rows * m * (rows_.cost + kEpilogueCost) + 20.0 * taken * size + 100.0 * n;
      found = find_extremes(problem);
      if (moved_.empty() || steps >= problem.max_steps || !(found.gap() > problem.tol)) break;
    }
    return steps;
  }

 private:
  // In multiply-adds. After so many, the call returns and the caller can report progress.
  static constexpr double kWorkPerCall = 1e12;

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

  void load_subproblem(const DualProblem& problem, const KktExtremes& found) {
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

  // Readies the kernel values within the working set. Those that are cached, or cheap, wait for
  // their first use.
  void load_set_rows() {
    const Index size = Index(variables_.size());
    set_rows_.reset(list_of(set_ids_));
    if (formula_.kind == kPrecomputed) return;
    single_rows_ = plan_.single_rows && !rows_.steps && PanelSet<T>::keeps(rows_, size);
    if (single_rows_) return set_lanes_.assign(rows_, list_of(set_ids_), team_.job, team_.size());

    if (whole_) update_.cache_all();
    set_members_.resize(size);
    for (Index k = 0; k < size; ++k) {
      set_members_[k] = update_.member(update_.position[std::max(variables_[k], 0)]);
    }
    const auto list_missing = [&] {
      missing_.clear();
      for (Index k = 0; k < size; ++k) {
        if (variables_[k] >= 0 && !cached_row(k)) missing_.push_back(std::int32_t(k));
      }
    };
    list_missing();
    if (plan_.collapse)
      update_.charge_toward_full_cache(0.6 * missing_.size() * size), list_missing();
    if (missing_.empty()) {
      if (!whole_ && !rows_.sparse && 3 * Index(moved_.size()) > 2 * size) gather_set_rows();
      return;
    }
    // Cached rows lend their entries to the others.
    for (Index k = 0; plan_.mirror && k < size; ++k) {
      if (variables_[k] >= 0 && cached_row(k)) set_row(k);
    }
    set_rows_.fill(team_, formula_, rows_, list_of(missing_), plan_.mirror);
  }

  // Where most rows will be used. Symmetry halves the reading, which takes most of the time.
  void gather_set_rows() {
    constexpr int L = kLanes<T>;
    const Index size = Index(variables_.size());
    std::vector<T*> rows(size);
    for (Index k = 0; k < size; ++k) rows[k] = set_rows_.claim(k);
    team_.job.parallel_for(size / L, team_.threads_for(size * size, 0), [&](Index block, int) {
      const Index first = block * L;
      for (Index k = first; k < first + L; ++k) {
        variables_[k] < 0 ? std::fill(rows[k] + first, rows[k] + size, T(0))
                          : gather(cached_row(k), set_members_, rows[k], first);
      }
      for (Index j = first + L; j < size; j += L) {
        Vec<T> square[L];
        for (int l = 0; l < L; ++l) square[l] = load(rows[first + l] + j);
        transpose(square);
        for (int l = 0; l < L; ++l) square[l].store_unaligned(rows[j + l] + first);
      }
    });
  }

  const T* cached_row(Index k) const { return update_.cached_row(set_members_[k]); }

  GPUSVM_INLINE const T* set_row(Index k) {
    const T* found = set_rows_.find(k);
    return found ? found : new_set_row(k);
  }

  const T* new_set_row(Index k) {
    T* __restrict row = set_rows_.claim(k);
    if (formula_.kind == kPrecomputed) {
      const Index first = set_ids_[k] * rows_.n_features;
      rows_.matrix->typed([&](auto* entries) { gather(entries + first, set_ids_, row); });
    } else if (single_rows_) {
      kernel_row(formula_, set_lanes_, 0, set_lanes_.size(), rows_, set_ids_[k], row);
    } else {
      gather(cached_row(k), set_members_, row);
    }
    return row;
  }

  // Takes over the subproblem's coefficients.
  void update_gradients(const DualProblem& problem) {
    moved_.clear(), lines_.clear(), weights_.clear();
    for (std::size_t k = 0; k < variables_.size(); ++k) {
      const Index i = variables_[k];
      if (i < 0 || subproblem_.coef[k] == problem.coef[i]) continue;
      const double change = subproblem_.coef[k] - problem.coef[i];
      problem.coef[i] = subproblem_.coef[k], problem.travel[i] += std::abs(change);
      moved_.push_back({update_.position[i], change, problem.is_free(i)});
      if (whole_) lines_.push_back(set_rows_.find(k)), weights_.push_back(change);
    }
    if (!whole_ || formula_.kind == kPrecomputed) {
      if (problem.size() > Index(update_.distinct.size())) merge_moves();
      return update_.apply(problem, moved_);
    }
    const Index size = Index(variables_.size());
    changes_.assign(size, 0);
    add_rows(lines_, weights_, size, changes_.data());
    for (Index k = 0; k < size; ++k) {
      if (variables_[k] >= 0) problem.gradient[variables_[k]] += changes_[k];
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

  Team team_;
  const RoundPlan& plan_;
  Formula formula_;
  const ConvertedRows<T>& rows_;
  GradientUpdate<T> update_;
  bool whole_, single_rows_;

  // The round.
  WorkingSet working_;
  Subproblem<T> subproblem_;
  std::vector<std::int32_t> sorted_, variables_, set_ids_, set_members_, missing_;
  PanelSet<T> set_lanes_;
  RowCache<T> set_rows_;
  std::vector<Move> moved_;
  std::vector<const T*> lines_;
  std::vector<double> weights_, changes_;
};

}  // namespace gpusvm
