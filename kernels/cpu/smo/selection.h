// One dual problem, its KKT gap, and the choice of a working set.
#pragma once

#include "cpu/core/rows.h"

namespace gpusvm {

// One problem of `Duals` and `AdvanceLimits` in gpusvm/backends/smo_protocol.py.
struct DualProblem {
  RowList rows;
  const double *lower, *upper;
  double *coef, *gradient, *travel;
  double gamma;
  bool per_sign;
  double tol;
  Index max_steps;

  Index size() const { return rows.count; }
  int group(Index i) const { return per_sign && lower[i] < 0; }
  bool is_free(Index i) const { return coef[i] > lower[i] && coef[i] < upper[i]; }
  Index count_free() const {
    Index count = 0;
    for (Index i = 0; i < size(); ++i) count += (coef[i] > lower[i]) & (coef[i] < upper[i]);
    return count;
  }
};

// For each equality constraint, the least gradient of a variable that can rise and the largest of
// one that can fall.
struct KktExtremes {
  double least[2] = {kInfinity<double>, kInfinity<double>};
  double most[2] = {-kInfinity<double>, -kInfinity<double>};

  double gap() const { return std::max(most[0] - least[0], most[1] - least[1]); }
};

// Calls body(first index, rise, fall) along one group: the gradients, or an infinity for a
// variable that cannot move that way.
template <typename Body>
GPUSVM_INLINE void for_movable(const DualProblem& problem, int group, Body&& body) {
  using V = Vec<double>;
  constexpr int L = kLanes<double>;
  const auto visit = [&](Index i, V lower, V upper, V coef, V gradient)
                         __attribute__((always_inline)) {
                           auto rises = coef<upper, falls = coef> lower;
                           if (problem.per_sign) {
                             const auto member = group ? lower < 0.0 : lower >= 0.0;
                             rises = rises & member, falls = falls & member;
                           }
                           body(i, xsimd::select(rises, gradient, V(kInfinity<double>)),
                                xsimd::select(falls, gradient, V(-kInfinity<double>)));
                         };
  const double* arrays[4] = {problem.lower, problem.upper, problem.coef, problem.gradient};
  const Index n = problem.size();
  Index i = 0;
  for (; i + L <= n; i += L) {
    visit(i, load(arrays[0] + i), load(arrays[1] + i), load(arrays[2] + i), load(arrays[3] + i));
  }
  double tail[4][L] = {};
  for (int a = 0; a < 4; ++a) std::copy(arrays[a] + i, arrays[a] + n, tail[a]);
  visit(i, load(tail[0]), load(tail[1]), load(tail[2]), load(tail[3]));
}

inline KktExtremes find_extremes(const DualProblem& problem) {
  KktExtremes found;
  for (int g = 0; g <= problem.per_sign; ++g) {
    Vec<double> least(found.least[g]), most(found.most[g]);
    for_movable(problem, g, [&](Index, Vec<double> rise, Vec<double> fall) {
      least = xsimd::min(least, rise), most = xsimd::max(most, fall);
    });
    found.least[g] = xsimd::reduce_min(least), found.most[g] = xsimd::reduce_max(most);
  }
  return found;
}

// One group's extreme gradients, and the sum and number of its free variables' gradients. A NaN
// shows as the largest. Group 0 starts `rising` and `falling`, and group 1 completes them.
inline std::array<double, 4> summarise_group(const DualProblem& problem, int group, double* rising,
                                             double* falling) {
  using V = Vec<double>;
  constexpr int L = kLanes<double>;
  V least(kInfinity<double>), most(-kInfinity<double>), sum(0.0), count(0.0);
  if (group && !problem.per_sign) return {least.get(0), most.get(0), 0, 0};
  xsimd::batch_bool<double> unordered(false);
  for_movable(problem, group, [&](Index i, V rise, V fall) {
    least = xsimd::min(least, rise), most = xsimd::max(most, fall);
    unordered = unordered | xsimd::isnan(rise) | xsimd::isnan(fall);
    const auto is_free = rise == fall;
    sum += xsimd::select(is_free, rise, V(0.0)), count += xsimd::select(is_free, V(1.0), V(0.0));
    double up[L], down[L];
    rise.store_unaligned(up), fall.store_unaligned(down);
    const auto keep = [&](Index lanes) __attribute__((always_inline)) {
      for (Index l = 0; l < lanes; ++l)
        rising[i + l] = group ? std::min(rising[i + l], up[l]) : up[l];
      for (Index l = 0; l < lanes; ++l)
        falling[i + l] = group ? std::max(falling[i + l], down[l]) : down[l];
    };
    i + L <= problem.size() ? keep(L) : keep(problem.size() - i);
  });
  return {xsimd::reduce_min(least), xsimd::any(unordered) ? std::nan("") : xsimd::reduce_max(most),
          xsimd::reduce_add(sum), xsimd::reduce_add(count)};
}

// The `count` entries of least key among those offered.
class Shortlist {
 public:
  void reset(Index count, double threshold) {
    count_ = count, threshold_ = threshold;
    entries_.clear();
  }

  GPUSVM_INLINE void offer(Index first, Vec<double> keys) {
    auto set = (keys < threshold_).mask();
    if (!set) return;
    double stored[kLanes<double>];
    keys.store_unaligned(stored);
    for (; set; set &= set - 1) {
      const int lane = __builtin_ctzll(set);
      entries_.push_back({stored[lane], std::int32_t(first + lane)});
    }
    if (Index(entries_.size()) >= 3 * count_) trim();
  }

  // Best first.
  const auto& finish() {
    if (Index(entries_.size()) > count_) trim();
    std::sort(entries_.begin(), entries_.end());
    return entries_;
  }

 private:
  void trim() {
    std::nth_element(entries_.begin(), entries_.begin() + count_ - 1, entries_.end());
    entries_.resize(count_);
    threshold_ = entries_.back().first;
  }

  Index count_;
  double threshold_;
  std::vector<std::pair<double, std::int32_t>> entries_;
};

// The worst violators, with part of the last set: without that, rounds undo each other's work.
class WorkingSet {
 public:
  std::vector<std::int32_t> members;
  Index unsettled;  // variables that are free or violate the conditions

  void reset(Index n_variables) {
    members.clear();
    chosen_.assign(n_variables, false);
  }

  void renew(const DualProblem& problem, const KktExtremes& found, Index size) {
    const int n_lists = 2 + 2 * problem.per_sign;
    unsettled = 0;
    for (int g = 0; g <= problem.per_sign; ++g) {
      const double least = found.least[g], most = found.most[g];
      lists_[2 * g].reset(size / 2, most), lists_[2 * g + 1].reset(size / 2, -least);
      for_movable(problem, g, [&](Index i, Vec<double> rise, Vec<double> fall) {
        unsettled += __builtin_popcountll(((rise <= most) | (fall >= least)).mask());
        lists_[2 * g].offer(i, rise), lists_[2 * g + 1].offer(i, -fall);
      });
    }

    // The newest free variables stay, up to half of the set.
    previous_.swap(members), members.clear();
    for (const std::int32_t i : previous_) chosen_[i] = false;
    kept_.clear();
    for (const std::int32_t i : previous_) {
      if (Index(kept_.size()) < size / 2 && problem.is_free(i))
        kept_.push_back(i), chosen_[i] = true;
    }
    const std::vector<std::pair<double, std::int32_t>>* ranked[4];
    for (int l = 0; l < n_lists; ++l) ranked[l] = &lists_[l].finish();
    for (Index rank = 0; rank < size / 2; ++rank) {
      if (Index(members.size() + kept_.size()) + n_lists > size) break;
      for (int l = 0; l < n_lists; ++l) {
        if (rank >= Index(ranked[l]->size())) continue;
        const std::int32_t i = (*ranked[l])[rank].second;
        if (!chosen_[i]) members.push_back(i), chosen_[i] = true;
      }
    }
    members.insert(members.end(), kept_.begin(), kept_.end());
  }

 private:
  Shortlist lists_[4];
  std::vector<std::int32_t> previous_, kept_;
  std::vector<char> chosen_;
};

}  // namespace gpusvm
