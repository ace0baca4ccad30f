// An active-set method for a working set on which SMO is slow.
//
// It solves for the free variables at once, by a Cholesky factor that follows them as they meet
// and leave their bounds. Its work grows with the number of such changes, and not, as SMO's does,
// with C or the condition of the kernel matrix.
#pragma once

#include <functional>

#include "cpu/smo/cholesky.h"
#include "cpu/smo/selection.h"

namespace gpusvm {

// The variables of a working set. Those of each equality constraint lie in a range of their own,
// padded to whole vectors with variables that cannot move.
struct SetVariables {
  std::vector<double> coef, lower, upper;
  Index ends[2];

  int group(Index i) const { return i >= ends[0]; }
  bool is_free(Index i) const { return coef[i] > lower[i] && coef[i] < upper[i]; }
};

// sums[k] += sum over r of weights[r] * lines[r][k], in double.
template <typename T>
void add_rows(const std::vector<const T*>& lines, const std::vector<double>& weights, Index length,
              double* __restrict sums) {
  std::size_t r = 0;
  for (; r + 4 <= lines.size(); r += 4) {
    const T *a = lines[r], *b = lines[r + 1], *c = lines[r + 2], *d = lines[r + 3];
    const double p = weights[r], q = weights[r + 1], s = weights[r + 2], t = weights[r + 3];
    for (Index k = 0; k < length; ++k) sums[k] += p * a[k] + q * b[k] + s * c[k] + t * d[k];
  }
  for (; r < lines.size(); ++r) {
    const T* line = lines[r];
    const double weight = weights[r];
    for (Index k = 0; k < length; ++k) sums[k] += weight * line[k];
  }
}

template <typename T>
class ActiveSet {
 public:
  static constexpr Index kMostFree = 2048;
  // Gives a variable's kernel values over the set.
  using Row = std::function<const T*(Index)>;

  // Work is counted in processor cycles, roughly, for n free variables.
  static double append_work(double n) { return n * n / 12 + 12 * n + 50; }
  static double pivot_work(double n) { return n * n / 7 + 60 * n + 200; }
  static double gradient_work(double n, double size) { return (n / 6 + 3) * size; }

  std::vector<double> gradient;

  // Goes on until the gap is at most `tol`, the work reaches `allowed`, or no step can be taken.
  // `scale` is a typical diagonal entry. Returns the work done.
  double solve(Job& job, SetVariables& set, double scale, double tol, double allowed,
               const Row& row) {
    set_ = &set, row_ = &row, scale_ = scale, work_ = 0;
    // A ridge outweighs the entries' rounding. It shortens steps, but does not move the optimum.
    for (ridge_ = sizeof(T) == 4 ? 5e-7 : 1e-14; ridge_ < 1e-3; ridge_ *= 8) {
      if (descend(job, tol, allowed)) break;
    }
    return work_;
  }

 private:
  // False if the matrix, with the ridge, is not definite.
  bool descend(Job& job, double tol, double allowed) {
    const Index size = set_->ends[1];
    factor_.reset(std::min(size, kMostFree));
    members_.clear(), is_member_.assign(size, false);
    for (auto& ones : ones_) ones.clear();
    // Free variables that depend on the others would only be pushed out again. They wait.
    for (Index i = 0; i < size; ++i) {
      if (set_->is_free(i) && !job.stopped() && !admit(i, 20)) return false;
    }
    for (int idle = 0; idle < 3 && work_ < allowed && !job.stopped();) {
      idle = move_members() ? 0 : idle + 1;
      const Index n_members = Index(members_.size());
      if (!(list_violators(idle ? 1 : 1 + n_members / 64) > tol)) break;
      for (const Index i : violators_) {
        if (!is_member_[i] && !admit(i, 0)) return false;
      }
    }
    return true;
  }

  // Adds variable i to the factor, unless its pivot is under `least` ridges. Each constraint's
  // variables get a constant on top of their entries, which changes no feasible step.
  bool admit(Index i, double least) {
    const Index n = factor_.size();
    if (n == kMostFree) return true;
    const T* values = (*row_)(i);
    const int group = set_->group(i);
    column_.resize(n);
    for (Index k = 0; k < n; ++k) {
      column_[k] = values[members_[k]] + (set_->group(members_[k]) == group ? scale_ : 0);
    }
    factor_.solve_transposed(column_.data());
    work_ += append_work(n);
    const double own = values[i] + scale_, ridge = ridge_ * own;
    const double pivot = own + ridge - dot(column_.data(), column_.data(), n);
    if (!(pivot > 0.25 * std::abs(ridge))) return false;
    if (pivot < least * ridge) return true;
    const double root = std::sqrt(pivot);
    factor_.append(column_.data(), root);
    for (int g = 0; g < 2; ++g) {
      ones_[g].push_back(((g == group) - dot(column_.data(), ones_[g].data(), n)) / root);
    }
    members_.push_back(i), is_member_[i] = true;
    return true;
  }

  // Takes the members to their optimum, dropping each that meets a bound on the way, and then
  // updates all gradients. Says whether any moved.
  bool move_members() {
    SetVariables& set = *set_;
    moved_.clear(), slopes_.clear();
    double levels[2];
    mean_by_group([&](Index k) { return gradient[members_[k]]; }, levels);
    for (const Index i : members_) {
      moved_.push_back({i, set.coef[i]}), slopes_.push_back(gradient[i] - levels[set.group(i)]);
    }
    factor_.solve_transposed(slopes_.data());
    while (!members_.empty()) {
      const Index n = factor_.size();
      find_direction();
      double length = 1;
      Index blocked = -1;
      for (Index k = 0; k < n; ++k) {
        const Index i = members_[k];
        const double room = (step_[k] > 0 ? set.upper[i] : set.lower[i]) - set.coef[i];
        if (std::abs(room) < length * std::abs(step_[k])) length = room / step_[k], blocked = k;
      }
      for (Index k = 0; k < n; ++k) {
        const Index i = members_[k];
        const double value = k != blocked   ? set.coef[i] + length * step_[k]
                             : step_[k] > 0 ? set.upper[i]
                                            : set.lower[i];
        set.coef[i] = std::clamp(value, set.lower[i], set.upper[i]), slopes_[k] *= 1 - length;
      }
      work_ += pivot_work(n);
      if (blocked < 0) break;
      dismiss(blocked);
    }
    return update_gradients();
  }

  // Newton's step among those that keep the sums.
  void find_direction() {
    const Index n = factor_.size();
    double* __restrict slopes = slopes_.data();
    const double *first = ones_[0].data(), *second = ones_[1].data();
    Index counts[2] = {};
    for (const Index i : members_) ++counts[set_->group(i)];
    const double aa = counts[0] ? dot(first, first, n) : 1,
                 as = counts[0] ? dot(first, slopes, n) : 0;
    const double bb = counts[1] ? dot(second, second, n) : 1,
                 bs = counts[1] ? dot(second, slopes, n) : 0;
    const double ab = counts[0] && counts[1] ? dot(first, second, n) : 0;
    const double inverse = 1 / (aa * bb - ab * ab);
    const double a = (bb * as - ab * bs) * inverse, b = (aa * bs - ab * as) * inverse;
    step_.resize(n);
    for (Index k = 0; k < n; ++k) step_[k] = -(slopes[k] -= a * first[k] + b * second[k]);
    factor_.solve(step_.data());
    double excess[2];
    mean_by_group([&](Index k) { return step_[k]; }, excess);
    const bool finite = std::isfinite(excess[0] + excess[1]);
    for (Index k = 0; k < n; ++k)
      step_[k] = finite ? step_[k] - excess[set_->group(members_[k])] : 0;
  }

  template <typename Value>
  void mean_by_group(Value&& value, double (&means)[2]) const {
    double first = 0, second = 0, count = 0;
    const Index n = Index(members_.size());
#pragma omp simd reduction(+ : first, second, count)
    for (Index k = 0; k < n; ++k) {
      const bool is_second = set_->group(members_[k]);
      first += is_second ? 0 : value(k), second += is_second ? value(k) : 0, count += is_second;
    }
    means[0] = first / std::max(n - count, 1.0), means[1] = second / std::max(count, 1.0);
  }

  void dismiss(Index k) {
    std::vector<double>* const solutions[] = {&slopes_, &ones_[0], &ones_[1]};
    factor_.remove(k, [&](Index i, double cosine, double sine) {
      for (auto* y : solutions) {
        const double above = (*y)[i], below = (*y)[i + 1];
        (*y)[i] = cosine * above + sine * below, (*y)[i + 1] = cosine * below - sine * above;
      }
    });
    for (auto* y : solutions) y->pop_back();
    is_member_[members_[k]] = false;
    members_.erase(members_.begin() + k);
  }

  bool update_gradients() {
    lines_.clear(), step_.clear();
    for (const auto& [i, before] : moved_) {
      if (set_->coef[i] == before) continue;
      lines_.push_back((*row_)(i)), step_.push_back(set_->coef[i] - before);
    }
    add_rows(lines_, step_, set_->ends[1], gradient.data());
    work_ += gradient_work(lines_.size(), set_->ends[1]);
    return !lines_.empty();
  }

  // Up to `count` from each side of each constraint's multiplier. Returns the gap.
  double list_violators(Index count) {
    const SetVariables& set = *set_;
    double gap = 0, levels[2];
    mean_by_group([&](Index k) { return gradient[members_[k]]; }, levels);
    violators_.clear();
    for (Index g = 0, begin = 0; g < 2 && begin < set.ends[1]; begin = set.ends[g++]) {
      if (begin == set.ends[g]) continue;
      const DualProblem part{{nullptr, 0, set.ends[g] - begin},
                             &set.lower[begin],
                             &set.upper[begin],
                             &set_->coef[begin],
                             &gradient[begin]};
      const KktExtremes found = find_extremes(part);
      if (!(found.gap() > 0)) continue;
      gap = std::max(gap, found.gap());
      const double least = found.least[0], most = found.most[0];
      const auto in_group = [&](Index i) { return set.group(i) == g; };
      const bool has_level = std::any_of(members_.begin(), members_.end(), in_group);
      const double level = has_level ? levels[g] : (least + most) / 2;
      // Those far less wrong than the worst are likely to be put right along with it.
      const double margin = (count > 1 ? 0.3 : 0.9) * std::max(level - least, most - level);
      lists_[0].reset(count, level - margin), lists_[1].reset(count, -level - margin);
      for_movable(part, 0, [&](Index i, Vec<double> rise, Vec<double> fall) {
        lists_[0].offer(i, rise), lists_[1].offer(i, -fall);
      });
      for (Shortlist& list : lists_) {
        for (const auto& entry : list.finish()) violators_.push_back(begin + entry.second);
      }
    }
    return gap;
  }

  SetVariables* set_;
  const Row* row_;
  double scale_, ridge_, work_;
  UpdatedCholesky factor_;
  std::vector<Index> members_, violators_;  // the first are the variables in the factor
  std::vector<char> is_member_;
  // Solutions of R'y = b: for the members' gradients, and for each constraint's ones.
  std::vector<double> slopes_, ones_[2];
  std::vector<double> column_, step_;
  std::vector<std::pair<Index, double>> moved_;
  std::vector<const T*> lines_;
  Shortlist lists_[2];
};

}  // namespace gpusvm
