// Dual coordinate ascent for the multinomial loss with the L2 penalty, a row at a time
// (Shalev-Shwartz and Zhang, 2013). The method of multipliers frees the intercepts.
//
// Precision: float32 throughout. The caller checks the result, and goes on from it, in float64.
// Layout:    the classes lie side by side, so that one vector operation serves eight of them.
//            Of two classes, whose weights are opposite, only the second has them stored.
#pragma once

#include "cpu/linear/dual.h"
#include "cpu/linear/products.h"

namespace gpusvm::linear {

// A row's variables are beta = cost * (onehot(label) - share). At the optimum the shares are its
// probabilities.
template <typename X>
class SoftmaxRule : public PlainRule {
 public:
  struct Item {
    Index row;
    int label;
    float cost, norm2 = -1;
  };

  // Within a sweep, a class's intercept moves as the weight of a constant column whose square is
  // its `mobility`, with a penalty on the distance from a multiplier.
  SoftmaxRule(const X& x, const std::vector<Item>& items, Index classes, const double* intercepts,
              const double* mobility, double tol, double max_sum)
      : x_(x),
        classes_(classes),
        count_(items.size()),
        side_(classes == 2 ? 1 : round_up(classes, 8)),
        padded_(classes == 2 ? 2 : round_up(side_, kLanes<float>)),
        tol_(tol),
        max_sum_(max_sum),
        W_(x.n_columns * side_),
        shares_(x.n_rows * padded_),
        lines_(kLines * padded_) {
    std::fill_n(W_.data(), x.n_columns * side_, 0.0f);
    std::fill_n(shares_.data(), x.n_rows * padded_, 0.0f);
    for (const Item& it : items) shares_[it.row * padded_ + it.label] = 1;
    std::fill_n(line(kIntercept), padded_, -1e30f);
    std::copy_n(intercepts, classes, line(kIntercept));
    std::copy_n(mobility, classes, line(kMobility));
  }

  void prefetch(const Item& near, const Item& far) const {
    x_.prefetch(near.row), x_.prefetch_offset(far.row);
    prefetch_array(&shares_[near.row * padded_], padded_);
  }
  bool steady() const { return true; }

  // An estimate of the relative duality gap, or more while an intercept's gradient is too large.
  // Only a sweep that has faded out may be the last.
  double error(const Violations& seen) {
    double gap = seen.total, excess = 0;
    for (Index k = 0; k < classes_; ++k) {
      const double sum = line(kSum)[k];
      gap += 2 * line(kMobility)[k] * sum * sum,
          excess = std::max(excess, std::abs(sum) / max_sum_);
    }
    error_ = std::max(gap / std::max(objective_, 1e-300), tol_ * excess * excess);
    return fading_ ? error_ : std::max(error_, 1.01 * tol_);
  }

  void after_sweep(Job&, Item*, Index, Index) {
    for (Index k = 0; k < classes_; ++k) line(kIntercept)[k] += line(kMobility)[k] * line(kSum)[k];
    fading_ = error_ * (error_ / earlier_error_) < 2 * tol_ && earlier_error_ < kInfinity;
    earlier_error_ = error_, objective_ = 0, visited_ = 0;
  }

  // One Newton step on the row's shares, with the secant curvature between them and p.
  bool visit(Item& it, double, Violations& seen) {
    if (it.norm2 < 0) it.norm2 = x_.sum(it.row, [](Index, double v) { return v * v; });
    if (classes_ == 2) return visit_two(it, seen);
    float *share = &shares_[it.row * padded_], *z = line(kScore), *p = line(kOdds);
    float *step = line(kStep), *give = line(kGive), *b = line(kIntercept);
    const Floats zero(0.0f), cost(it.cost);
    each_piece([&](Index first, auto size) { dots<size>(it.row, first); });
    Floats total = zero, surplus = zero, room = zero, gap = zero, mean = zero;
    const Floats own(z[it.label] + b[it.label]);
    each_vector([&](Index k) {
      // Against the row's own class, and so that products stay normal numbers. Padding has no odds.
      const Floats power = float(kLog2e) * (load(z + k) + load(b + k) - own);
      const Floats odds = VectorMath::exp2(xsimd::clip(power, Floats(-40.0f), Floats(30.0f)) - 30);
      const Floats kept = xsimd::select(power > Floats(-1e29f), odds, zero);
      kept.store_unaligned(p + k), total += kept;
    });
    const float scale = 1 / xsimd::reduce_add(total);
    each_vector([&](Index k) {
      const Floats a = load(share + k), chance = scale * load(p + k), residual = chance - a;
      const Floats h = logarithmic_mean(a, chance);
      const Floats stiffness = 1.0f + cost * (it.norm2 + load(line(kMobility) + k)) * h;
      const Floats scaled = residual / (stiffness * h), damped = h / stiffness;
      (scaled * h).store_unaligned(step + k), damped.store_unaligned(give + k);
      surplus += scaled * h - residual, room += damped, gap += scaled * stiffness * residual;
      mean += a * load(z + k);
    });
    // The level at which the new shares add up to one.
    const float level = xsimd::reduce_add(surplus) / xsimd::reduce_add(room);
    const float length = next_length();
    each_vector([&](Index k) {
      const Floats wanted = load(share + k) + length * (load(step + k) - level * load(give + k));
      const Floats moved = xsimd::select(wanted > Floats(1e-12f), wanted, zero);
      const Floats change = cost * (load(share + k) - moved);
      moved.store_unaligned(share + k), change.store_unaligned(step + k);
      (load(b + k) + load(line(kMobility) + k) * change).store_unaligned(b + k);
      (load(line(kSum) + k) + change).store_unaligned(line(kSum) + k);
    });
    each_piece([&](Index first, auto size) { add<size>(it.row, first); });
    seen.total += it.cost * xsimd::reduce_add(gap) / 2;
    const float penalty = (z[it.label] - xsimd::reduce_add(mean)) / 2;
    objective_ += it.cost * (penalty - std::log(scale * p[it.label]));
    return true;
  }

  // W is (classes, width), and `duals` is (classes, rows).
  void write(const double* cost, const std::int64_t* labels, double* W, double* duals) {
    const Index width = x_.width();
    for (Index j = 0; j < x_.n_columns; ++j) {
      if (classes_ == 2) {
        W[j] = -W_[j], W[width + j] = W_[j];
      } else {
        for (Index k = 0; k < classes_; ++k) W[k * width + j] = W_[j * side_ + k];
      }
    }
    for (Index k = 0; k < classes_ && x_.bias != 0; ++k)
      W[k * width + x_.n_columns] = line(kIntercept)[k] / x_.bias;
    for (Index i = 0; i < x_.n_rows; ++i) {
      double others = 0;
      for (Index k = 0; k < classes_; ++k) {
        const double dual = k == labels[i] ? 0 : cost[i] * shares_[i * padded_ + k];
        duals[k * x_.n_rows + i] = -dual, others += dual;
      }
      duals[labels[i] * x_.n_rows + i] = others;
    }
  }

 private:
  using Floats = Vec<float>;
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  // Vectors over the classes. kSum adds up the rows' variables, and is zero at the optimum.
  enum Line { kIntercept, kMobility, kSum, kScore, kOdds, kStep, kGive, kLines };

  float* line(Line which) { return lines_.data() + which * padded_; }

  // An approximation to it.
  template <typename T>
  static GPUSVM_INLINE T logarithmic_mean(T a, T b) {
    return xsimd::sqrt(a * b) * (2.0f / 3) + (a + b) * (1.0f / 6) + 1e-20f;
  }

  // The last rows of a sweep leave noise in the gradient, unless their steps fade out.
  float next_length() {
    return fading_ ? std::min(1.0f, 3.0f * (count_ - visited_++) / count_) : 1.0f;
  }

  // The same step in scalars, which spares the sums across lanes. `a` is the other class's share.
  bool visit_two(const Item& it, Violations& seen) {
    const int own = it.label, other = 1 - own;
    float *share = &shares_[2 * it.row], *b = line(kIntercept), *w = W_.data();
    const float sign = own - other, a = share[other];
    const float z = sign * x_.sum(it.row, [w](Index j, double v) { return v * w[j]; });
    const float odds = std::exp(std::clamp(b[other] - b[own] - 2 * z, -27.0f, 20.0f));
    const float p = 1 / (1 + odds), residual = odds * p - a;
    const float h = logarithmic_mean(a, odds * p), k = logarithmic_mean(share[own], p);
    const float reach = it.cost * (2 * it.norm2 + line(kMobility)[0] + line(kMobility)[1]);
    const float step = next_length() * residual * (h + k) / (h + k + reach * h * k);
    const float moved = a + step > 1e-12f ? std::min(a + step, 1.0f) : 0;
    const float change = sign * it.cost * (moved - a);  // of the second class
    share[other] = moved, share[own] = 1 - moved;
    b[0] -= line(kMobility)[0] * change, b[1] += line(kMobility)[1] * change;
    line(kSum)[0] -= change, line(kSum)[1] += change;
    x_.each(it.row, [=](Index j, double v) { w[j] += change * float(v); });
    seen.total += it.cost * residual * residual * (1 / h + 1 / k) / 2;
    objective_ += it.cost * (a * z - std::log(p));
    return true;
  }

  template <typename Body>
  GPUSVM_INLINE void each_vector(Body&& body) const {
    for (Index k = 0; k < padded_; k += kLanes<float>) body(k);
  }

  // Calls body(first class, how many eights), for as many classes as stay in registers.
  template <typename Body>
  GPUSVM_INLINE void each_piece(Body&& body) const {
    const Index whole = side_ / 32 * 4;
    if (side_ / 8 - whole != 3) {
      return in_pieces<4>(0, side_ / 8, [&](Index k, auto size) { body(8 * k, size); });
    }
    for (Index k = 0; k < whole; k += 4) body(8 * k, std::integral_constant<Index, 4>{});
    body(8 * whole, std::integral_constant<Index, 3>{});
  }

  // Calls body(the weights of a column, from class `first` on; the row's value there; 0 or 1).
  template <typename Body>
  GPUSVM_INLINE void each_entry(Index row, Index first, Body&& body) const {
    const auto* values = x_.values;
    Index e = 0, end = x_.n_columns;
    if constexpr (X::kDense) values = x_.row(row);
    if constexpr (!X::kDense) e = x_.offsets[row], end = x_.offsets[row + 1];
    const auto call = [&, w = &W_[first], side = side_, x = x_](Index entry, int parity) {
      Index column = entry;
      if constexpr (!X::kDense) column = x.columns[entry];
      body(reinterpret_cast<Eight*>(w + column * side), float(values[entry]), parity);
    };
    for (; e + 1 < end; e += 2) call(e, 0), call(e + 1, 1);
    if (e < end) call(e, 0);
  }

  template <Index N>
  GPUSVM_INLINE void dots(Index row, Index first) {
    Eight sums[2][N] = {};
    each_entry(row, first, [&](const Eight* w, float value, int parity) {
      for (Index v = 0; v < N; ++v) sums[parity][v] += value * w[v];
    });
    Eight* z = reinterpret_cast<Eight*>(line(kScore) + first);
    for (Index v = 0; v < N; ++v) z[v] = sums[0][v] + sums[1][v];
  }

  template <Index N>
  GPUSVM_INLINE void add(Index row, Index first) {
    Eight change[N];
    for (Index v = 0; v < N; ++v) change[v] = reinterpret_cast<Eight*>(line(kStep) + first)[v];
    each_entry(row, first, [&](Eight* w, float value, int) {
      for (Index v = 0; v < N; ++v) w[v] += value * change[v];
    });
  }

  const X& x_;
  Index classes_, count_, side_, padded_, visited_ = 0;
  double tol_, max_sum_, objective_ = 0, error_ = kInfinity, earlier_error_ = kInfinity;
  bool fading_ = false;
  Buffer<float> W_, shares_;
  std::vector<float> lines_;
};

}  // namespace gpusvm::linear
