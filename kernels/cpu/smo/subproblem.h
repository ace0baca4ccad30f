// Second-order SMO on one working set (Fan, Chen and Lin, 2005).
#pragma once

#include "common/pair_step.h"
#include "cpu/smo/active_set.h"
#include "cpu/smo/plan.h"

namespace gpusvm {

// Bounds enter the searches as added infinities, so that those have no branches. Gradients are kept
// in T, relative to their constraint's middle and the starting gap.
template <typename T>
class Subproblem : public SetVariables {
 public:
  std::vector<T> gradient, diagonal;
  double unit;  // of `gradient`
  // The problem's steps before this working set, and those after which SMO counts as slow on it.
  Index earlier_steps, slow_from;

  void resize(Index size) {
    coef.assign(size, 0), lower.assign(size, 0), upper.assign(size, 0);
    gradient.assign(size, 0), diagonal.assign(size, 0);
    raise_mask_.resize(size), lower_mask_.resize(size);
  }

  // Steps until the gap is at most `tol`. row(i) gives variable i's kernel values over the set.
  // SMO takes up to `usual_steps`. Where it is slow, the active-set method takes over, whose work
  // counts as the steps that would have taken as long, up to `max_steps` in all.
  template <typename Row>
  Index solve(Job& job, const RoundPlan& plan, double tol, Index usual_steps, Index max_steps,
              Row&& row) {
    using Finish = ActiveSet<T>;
    const Index size = ends[1];
    const double rank = plan.rank + 2;  // each constraint adds one
    const double step_work = 150 + 0.17 * sizeof(T) * size;
    usual_steps = std::min(usual_steps, max_steps);
    Index steps = 0;
    // SMO is judged over stretches that take as long as the other's start would.
    for (Index shortest = 200; steps < usual_steps;) {
      const auto start_work = [&](double n_free) {
        const double n = std::min(n_free, rank);
        return (n_free - 2 * n / 3) * Finish::append_work(n);
      };
      const double first = start_work(note_states().first);
      const Index stretch = std::min<Index>(shortest + first / step_work, usual_steps - steps);
      const Index taken = take_pair_steps(tol, stretch, relaxation(plan, steps), row);
      steps += taken;
      if (taken < stretch || steps == max_steps) break;
      const auto [n_free, n_changed] = note_states();
      const double n = std::min<double>(n_free, rank);
      const double change_work =
          Finish::pivot_work(n) + Finish::gradient_work(std::min(n, 24.0), size);
      const double needed = start_work(n_free) + 0.7 * n_changed * change_work;
      if (needed > plan.active_set * taken * step_work) continue;

      double scale = 0;
      for (Index i = 0; i < size; ++i) scale += std::abs(diagonal[i]) / size;
      active_set_.gradient.resize(size);
      for (Index i = 0; i < size; ++i) active_set_.gradient[i] = gradient[i] * unit;
      const double allowed = (max_steps - steps) * step_work;
      const double work = active_set_.solve(job, *this, scale, tol, allowed, std::ref(row));
      for (Index i = 0; i < size; ++i) gradient[i] = T(active_set_.gradient[i] / unit);
      steps = std::min<Index>(steps + work / step_work, max_steps);
      shortest = 2 * steps;  // for the case that it failed
    }
    return steps;
  }

 private:
  using V = Vec<T>;

  // Where SMO is slow, later steps tend to move a variable further the same way, so it pays to
  // overshoot (successive over-relaxation). The first steps are exact, and end a tiny problem.
  double relaxation(const RoundPlan& plan, Index steps) const {
    return 1 + (plan.relaxation - 1) * std::min(double(earlier_steps + steps) / slow_from, 1.0);
  }

  // The numbers of free variables, and of those that have met or left a bound since the last call.
  std::pair<Index, Index> note_states() {
    states_.resize(ends[1]);
    Index n_free = 0, n_changed = 0;
    for (Index i = 0, size = ends[1]; i < size; ++i) {
      const Index state = (coef[i] > lower[i]) + 2 * (coef[i] < upper[i]);
      n_free += state == 3, n_changed += state != states_[i], states_[i] = state;
    }
    return {n_free, n_changed};
  }

  template <typename Row>
  GPUSVM_OUTLINE Index take_pair_steps(double tol, Index max_steps, double factor, Row&& row) {
    for (Index i = 0; i < ends[1]; ++i) set_masks(i);
    const int n_ranges = ends[0] < ends[1] ? 2 : 1;
    const Index begins[2] = {0, ends[0]};
    Extremes found[2];
    for (int g = 0; g < n_ranges; ++g) found[g] = scan<false>(begins[g], ends[g], 0, {}, {});
    Index steps = 0;
    for (; steps < max_steps; ++steps) {
      const int g = n_ranges == 2 && found[1].gap() > found[0].gap();
      if (!(found[g].gap() * unit > tol)) break;
      const Index i = found[g].raised;
      const T* raised = row(i);
      const Index j = partner(begins[g], ends[g], i, raised);
      const T* lowered = row(j);
      const double curvature = (double(raised[i]) - raised[j]) + (double(lowered[j]) - lowered[i]);
      const double slope = (double(gradient[j]) - gradient[i]) * unit;
      if (!(slope > 0)) break;
      const PairStep step =
          pair_step(factor * slope, curvature, coef[i], upper[i], coef[j], lower[j]);
      if (step.raised == coef[i] && step.lowered == coef[j]) break;
      coef[i] = step.raised, coef[j] = step.lowered;
      set_masks(i), set_masks(j);
      for (int h = 0; h < n_ranges; ++h) {
        found[h] = scan<true>(begins[h], ends[h], T(step.length / unit), raised, lowered);
      }
      // An exact step leaves the two gradients equal. Rounding must not choose between them.
      if (factor == 1 && found[g].raised == j && is_free(i) && is_free(j)) found[g].raised = i;
    }
    return steps;
  }

  struct Extremes {
    T least, most;  // gradients: of variables that can rise, and of those that can fall
    Index raised;
    double gap() const { return double(most) - least; }
  };

  void set_masks(Index i) {
    raise_mask_[i] = coef[i] < upper[i] ? 0 : kInfinity<T>;
    lower_mask_[i] = coef[i] > lower[i] ? 0 : -kInfinity<T>;
  }

  // The first index that holds `best`, whatever the width. `offsets` has each lane's vector's.
  static GPUSVM_INLINE Index locate(V values, T best, V offsets) {
    alignas(64) T stored[kLanes<T>];
    offsets.store_aligned(stored);
    auto lanes = (values == best).mask();
    int first = lanes ? __builtin_ctzll(lanes) : 0;
    while (lanes &= lanes - 1) {
      if (const int lane = __builtin_ctzll(lanes); stored[lane] < stored[first]) first = lane;
    }
    return Index(stored[first]) + first;
  }

  template <bool update>
  GPUSVM_INLINE Extremes scan(Index begin, Index end, T length, const T* raised, const T* lowered) {
    T* __restrict g = gradient.data();
    const T *raise_mask = raise_mask_.data(), *lower_mask = lower_mask_.data();
    V least(kInfinity<T>), most(-kInfinity<T>), at{T(begin)}, where = at;
    for (Index k = begin; k < end; k += kLanes<T>, at += T(kLanes<T>)) {
      V value = load(g + k);
      if constexpr (update) {
        value = xsimd::fma(load(raised + k) - load(lowered + k), V(length), value);
        value.store_unaligned(g + k);
      }
      const V candidate = value + load(raise_mask + k);
      where = xsimd::select(candidate < least, at, where);
      least = xsimd::min(least, candidate);
      most = xsimd::max(most, value + load(lower_mask + k));
    }
    const T best = xsimd::reduce_min(least);
    return {best, xsimd::reduce_max(most), locate(least, best, where)};
  }

  // The variable whose fall, against i's rise, gains most: slope^2 / curvature.
  GPUSVM_INLINE Index partner(Index begin, Index end, Index i, const T* row) const {
    const T *g = gradient.data(), *mask = lower_mask_.data(), *self = diagonal.data();
    const V own_gradient(g[i]), own_self(self[i]), flat{T(kMinCurvature)};
    V most(0), at{T(begin)}, where = at;
    for (Index k = begin; k < end; k += kLanes<T>, at += T(kLanes<T>)) {
      const V slope = xsimd::max(load(g + k) - own_gradient + load(mask + k), V(0));
      const V curvature = xsimd::fnma(load(row + k), V(2), load(self + k) + own_self);
      const V gain = slope * slope / xsimd::max(curvature, flat);
      where = xsimd::select(gain > most, at, where);
      most = xsimd::max(most, gain);
    }
    return locate(most, xsimd::reduce_max(most), where);
  }

  std::vector<T> raise_mask_, lower_mask_;
  std::vector<Index> states_;
  ActiveSet<T> active_set_;
};

}  // namespace gpusvm
