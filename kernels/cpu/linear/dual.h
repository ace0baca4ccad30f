// Dual coordinate descent with shrinking for L2-penalised linear models, where w = X' beta:
// Hsieh et al. (2008) for the hinge losses, Ho and Lin (2012) for regression, Yu et al. (2011)
// for the logistic loss and Keerthi et al. (2008) for Crammer and Singer's.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/linear/free_set.h"
#include "cpu/linear/products.h"

namespace gpusvm::linear {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Outcome {
  double passes;  // coordinate visits, in units of a whole sweep
  bool converged;
};

// The KKT violations of one sweep, as LIBLINEAR's criteria need them.
struct Violations {
  double highest = 0, lowest = 0, total = 0;

  void add(double violation) {
    highest = std::max(highest, violation), lowest = std::min(lowest, violation);
    total += std::abs(violation);
  }
  double largest() const { return std::max(highest, -lowest); }
};

// Predicts from the rate of convergence whether sweeps will finish within their limit.
class Pace {
 public:
  // `total` is the sum of the violations, which must still fall by the factor `distance`.
  bool too_slow(double passes, double total, double distance, double max_passes) {
    if (passes < passes_ + 4) return false;
    const double rate = std::log(total_ / total) / (passes - passes_);
    passes_ = passes, total_ = total;
    return std::log(distance) > rate * (max_passes - passes);
  }

 private:
  double passes_ = 0, total_ = kInfinity;
};

struct PlainRule {
  // Whether a visit may skip parts of its coordinate, except in a sweep that is to be whole.
  static constexpr bool kShrinksWithin = false;
  void before_sweep(bool) {}
  template <typename Item>
  void after_sweep(Job&, Item*, Index, Index) {}
};

// Sweeps in random order until one whole sweep has rule.error(violations) <= tol. Where the rule
// converges at a steady rate, they stop as soon as that rate is seen to be too low.
// rule.visit(item, slack, violations) updates a coordinate, or returns false to shrink it away
// because its gradient holds it at a bound by more than `slack`.
template <typename Item, typename Rule>
Outcome sweep(Job& job, std::vector<Item>& items, Rule& rule, double tol, double max_passes,
              std::uint64_t seed) {
  const Index count = items.size();
  Shuffler shuffler(seed);
  Index active = count;
  double visits = 0, slack = kInfinity, recheck_at = 0;
  bool recheck = true;
  std::uint32_t ticks = 0;
  Pace pace;
  if (count == 0) return {0, true};
  while (visits + active <= max_passes * count) {
    const bool whole = Rule::kShrinksWithin ? recheck : active == count;
    rule.before_sweep(whole);
    Violations seen;
    shuffler.shuffle(items, active);
    visits += std::max(active, count / 1000);
    Index kept = 0;
    for (Index s = 0; s < active; ++s) {
      if (++ticks % 1024 == 0 && job.stopped()) return {visits / count, false};
      if (s + 12 < active) rule.prefetch(items[s + 6], items[s + 12]);
      if (!rule.visit(items[s], slack, seen)) continue;
      if (kept != s) std::swap(items[kept], items[s]);
      ++kept;
    }
    const double error = rule.error(seen);
    if (whole && error <= tol) return {visits / count, true};
    if (rule.steady() && pace.too_slow(visits / count, seen.total, error / tol, max_passes)) break;
    rule.after_sweep(job, items.data(), kept, active);
    // Looking at every coordinate again after each tenfold gain avoids polishing the answer to
    // a problem from which the wrong ones were dropped.
    if (whole) recheck_at = std::max(tol, 0.1 * error);
    recheck = error <= recheck_at;
    active = recheck ? count : kept;
    slack = seen.largest();
  }
  return {visits / count, false};
}

// The loss of a row is max over beta of beta (target - z) - epsilon |beta| - ridge beta^2 / 2.
// Squared losses have ridge = 1 / (2 cost); the others have |beta| <= cost. In classification
// beta has the sign of the target, which is +-1.
template <typename X>
struct PiecewiseRule : PlainRule {
  struct Item {
    Index row;
    double beta, target, limit, inverse;  // `limit` is the ridge, or the bound on |beta|
  };
  const X& x;
  double* w;
  bool squared, regression;
  double epsilon;
  FreeSetPlan plan;
  double credit = 0;  // the cost of the sweeps so far, less that of the exact steps

  Item item(Index row, double beta, double target, double cost) const {
    const double ridge = squared ? 0.5 / cost : 0;
    return {row, beta, target, squared ? ridge : cost, 1 / std::max(x.norm2(row) + ridge, 1e-300)};
  }
  void prefetch(const Item& near, const Item& far) const {
    x.prefetch(near.row), x.prefetch_offset(far.row);
  }
  bool steady() const { return squared; }
  double error(const Violations& seen) const {
    return regression ? seen.total : seen.highest - seen.lowest;
  }

  bool visit(Item& it, double slack, Violations& seen) const {
    const double gradient = x.dot(it.row, w) - it.target + (squared ? it.limit * it.beta : 0);
    // Work on the side of zero where beta is, or where it would go.
    const double side = std::copysign(1.0, !regression    ? it.target
                                           : it.beta != 0 ? it.beta
                                                          : -gradient);
    const double size = side * it.beta, slope = side * gradient + epsilon;
    const double bound = squared ? kInfinity : it.limit;
    // Under a squared loss margins move far less than the worst violation, so rows can go sooner.
    if (size == 0 && slope >= 0) return slope <= (squared ? 0.03 * slack : slack);
    if (size == bound && slope <= 0) return -slope <= slack;
    seen.add(slope);
    double moved = size - slope * it.inverse;
    if (moved < 0) moved = regression ? std::min(moved + 2 * epsilon * it.inverse, 0.0) : 0;
    const double beta = side * std::clamp(moved, -bound, bound);
    x.add(it.row, beta - it.beta, w);
    it.beta = beta;
    return true;
  }

  // Solves for the free variables together, whenever the sweeps have cost as much as that will.
  void after_sweep(Job& job, Item* items, Index count, Index visited) {
    if (squared) return;
    credit += visited * plan.visit;
    const auto is_free = [](const Item& it) {
      return it.beta != 0 && std::abs(it.beta) < it.limit;
    };
    const double size =
        std::min<double>(std::count_if(items, items + count, is_free), plan.at_once);
    const double cost = plan.products(size) + (2 + size / 3) * plan.factor(size);
    const double scratch = x.width() / 4.0;  // the cost of clearing a dense row
    if (size < 2 || size > plan.max_size || credit < cost + scratch) return;
    std::vector<FreeVariable> free;
    for (Item* it = items; it < items + count && free.size() < size; ++it) {
      if (!is_free(*it)) continue;
      const double end = std::copysign(it->limit, it->beta);
      const double gradient = x.dot(it->row, w) - it->target + std::copysign(epsilon, end);
      free.push_back({it->row, &it->beta, std::min(end, 0.0), std::max(end, 0.0), gradient});
    }
    credit -= solve_free_set(job, x, plan, free, w, 2 * credit) + scratch;
  }
};

// beta = target * cost * sigmoid(logit). The logit keeps its precision at both ends of the range.
template <typename X>
struct LogisticRule : PlainRule {
  struct Item {
    Index row;
    double beta, signed_cost, logit, norm2;
  };
  const X& x;
  double* w;

  Item item(Index row, double beta, double target, double cost) const {
    const double share = std::clamp(std::abs(beta) / cost, 1e-16, 1 - 1e-16);
    return {row, beta, target * cost, std::log(share / (1 - share)), x.norm2(row)};
  }
  void prefetch(const Item& near, const Item& far) const {
    x.prefetch(near.row), x.prefetch_offset(far.row);
  }
  bool steady() const { return true; }
  double error(const Violations& seen) const { return seen.largest(); }

  // Finds the root of logit + margin + reach * (sigmoid(logit) - start) by bracketed Newton steps.
  bool visit(Item& it, double, Violations& seen) const {
    const double margin = std::copysign(1.0, it.signed_cost) * x.dot(it.row, w);
    const double reach = it.norm2 * std::abs(it.signed_cost), start = it.beta / it.signed_cost;
    double low = -margin - reach * (1 - start), high = -margin + reach * start;
    double logit = it.logit, share = start, residual = logit + margin;
    seen.add(residual);
    const double enough = 0.1 * std::min(std::abs(residual), 1.0) + 1e-14;
    for (int step = 0; step < 60 && std::abs(residual) > enough; ++step) {
      if (residual > 0) high = std::min(high, logit);
      if (residual < 0) low = std::max(low, logit);
      logit = std::clamp(logit - residual / (1 + reach * share * (1 - share)), low, high);
      if (step > 0 && (logit == low || logit == high)) logit = (low + high) / 2;
      share = 1 / (1 + std::exp(-logit));
      residual = logit + margin + reach * (share - start);
    }
    const double beta = share * it.signed_cost;
    x.add(it.row, beta - it.beta, w);
    it.beta = beta, it.logit = logit;
    return true;
  }
};

// One problem whose rows each have one dual variable. `beta` and the rule's w are updated.
template <typename Rule>
Outcome sweep_rows(Job& job, Rule rule, const double* target, const double* cost, double* beta,
                   double tol, double max_passes, std::uint64_t seed) {
  std::vector<typename Rule::Item> items;
  items.reserve(rule.x.n_rows);
  for (Index i = 0; i < rule.x.n_rows; ++i) {
    if (cost[i] > 0) items.push_back(rule.item(i, beta[i], target[i], cost[i]));
  }
  const Outcome outcome = sweep(job, items, rule, tol, max_passes, seed);
  for (const auto& item : items) beta[item.row] = item.beta;
  return outcome;
}

// The weights of several classes, given as (classes, width). Sparse rows get a copy with the
// classes side by side, so that one vector operation serves an entry for all of them.
template <typename X>
class ClassWeights {
 public:
  ClassWeights(const X& x, Index classes, double* W)
      : x_(x),
        classes_(classes),
        W_(W),
        mixed_(X::kDense ? 0 : x.width() * classes + kSide),
        row_(X::kDense ? x.n_columns + 1 : 0, x.bias) {
    exchange([](double& given, double& mixed) { mixed = given; });
  }
  ~ClassWeights() {
    exchange([](double& given, double& mixed) { given = mixed; });
  }

  // The scores of the `count` listed classes, in their order. Both arrays have room for a vector
  // beyond the classes, and the list holds classes there too.
  void dots(Index row, const Index* listed, Index count, double* scores) {
    if constexpr (X::kDense) {
      std::copy_n(x_.row(row), x_.n_columns, row_.begin());
      const Design<DenseRows<double>> weights{{W_, classes_, x_.width()}, 0};
      for (Index s = 0; s < count; s += 4) {
        double four[1][4];
        FourRows(weights, listed + s).dots(row_.data(), four);
        std::copy_n(four[0], 4, scores + s);
      }
    } else if (count * kSide < classes_) {
      for (Index s = 0; s < count; ++s) {
        const auto at = [w = &mixed_[listed[s]], step = classes_](Index j) { return w[j * step]; };
        scores[s] = x_.sum(row, [&](Index j, double value) { return value * at(j); });
        if (x_.bias != 0) scores[s] += x_.bias * at(x_.n_columns);
      }
    } else {
      for (Index m = 0; m < classes_; m += kSide) {
        const auto at = [w = &mixed_[m], this](Index j) { return load(w + j * classes_); };
        Vec<double> sum = x_.sum(row, [&](Index j, double value) { return value * at(j); });
        if (x_.bias != 0) sum += x_.bias * at(x_.n_columns);
        sum.store_unaligned(scores + m);
      }
      for (Index s = 0; s < count; ++s) scores[s] = scores[listed[s]];
    }
  }

  void add(Index row, double scale, Index m) {
    if constexpr (X::kDense) return x_.add(row, scale, W_ + m * x_.width());
    const auto add = [w = mixed_.data() + m, step = classes_, scale](Index j, double value) {
      w[j * step] += scale * value;
    };
    x_.each(row, add);
    if (x_.bias != 0) add(x_.n_columns, x_.bias);
  }

 private:
  static constexpr Index kSide = kLanes<double>;

  template <typename Copy>
  void exchange(Copy copy) {
    for (Index j = 0; !X::kDense && j < x_.width(); ++j) {
      for (Index m = 0; m < classes_; ++m) copy(W_[m * x_.width() + j], mixed_[j * classes_ + m]);
    }
  }

  const X& x_;
  Index classes_;
  double* W_;
  std::vector<double> mixed_, row_;
};

// A row's variables are beta = cost * onehot(label) - share, where the shares are not negative
// and add up to the cost. They are solved for together, by projection onto that simplex.
// Between whole sweeps, a row leaves out the classes that score far below those with a share.
template <typename X>
class CrammerSingerRule : public PlainRule {
 public:
  struct Item {
    Index row, label;
    double cost, norm2;
  };

  // `shares` is (rows, classes), and W is (classes, width).
  CrammerSingerRule(const X& x, Index classes, double* shares, double* W)
      : x_(x),
        classes_(classes),
        shares_(shares),
        W_(x, classes, W),
        near_(x.n_rows * classes, true),
        listed_(classes + 4),
        score_(classes + 4 + kLanes<double>),
        point_(classes) {}

  void prefetch(const Item& near, const Item& far) const {
    x_.prefetch(near.row), x_.prefetch_offset(far.row);
    prefetch_array(&near_[near.row * classes_], classes_);
    prefetch_line(shares_ + near.row * classes_);
  }
  bool steady() const { return false; }

  double error(const Violations& seen) const { return seen.highest; }
  void before_sweep(bool whole) { complete_ = whole; }
  static constexpr bool kShrinksWithin = true;

  bool visit(const Item& it, double slack, Violations& seen) {
    double* share = shares_ + it.row * classes_;
    char* near = &near_[it.row * classes_];
    Index count = 0, used = 0;
    for (Index m = 0; m < classes_; ++m) listed_[count] = m, count += complete_ | near[m];
    std::fill_n(&listed_[count], 4, listed_[0]);
    W_.dots(it.row, listed_.data(), count, score_.data());
    double top = -kInfinity, top_unused = -kInfinity, lowest_used = kInfinity;
    for (Index s = 0; s < count; ++s) {
      score_[s] += listed_[s] != it.label;
      top = std::max(top, score_[s]);
      if (share[listed_[s]] > 0) {
        lowest_used = std::min(lowest_used, score_[s]), ++used;
      } else {
        top_unused = std::max(top_unused, score_[s]);
      }
    }
    for (Index s = 0; s < count; ++s) near[listed_[s]] = score_[s] >= lowest_used - 0.2 * slack;
    if (top <= lowest_used) return used > 1 || lowest_used - top_unused <= slack;
    seen.add(top - lowest_used);
    for (Index s = 0; s < count; ++s) {
      point_[s] = share[listed_[s]] + (score_[s] - top) / std::max(it.norm2, 1e-200);
    }
    const double level = simplex_level(it.cost, count);
    for (Index s = 0; s < count; ++s) {
      const Index m = listed_[s];
      const double moved = std::max(point_[s] - level, 0.0);
      if (moved != share[m]) W_.add(it.row, share[m] - moved, m);
      share[m] = moved, near[m] |= moved > 0;
    }
    return true;
  }

 private:
  // The level above which the first `size` points add up to `total` (Michelot, 1986).
  double simplex_level(double total, Index size) const {
    double level = *std::max_element(point_.begin(), point_.begin() + size) - 2 * total;
    for (Index before = size + 1;;) {
      double sum = 0;
      Index count = 0;
      for (Index s = 0; s < size; ++s) {
        if (point_[s] > level) sum += point_[s], ++count;
      }
      if (count >= before || count == 0) return level;
      level = (sum - total) / count, before = count;
    }
  }

  const X& x_;
  Index classes_;
  double* shares_;
  bool complete_ = true;
  ClassWeights<X> W_;
  std::vector<char> near_;
  std::vector<Index> listed_;
  std::vector<double> score_, point_;
};

}  // namespace gpusvm::linear
