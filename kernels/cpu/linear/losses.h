// Smooth losses at Z + length * shift, in one pass. gpusvm/solvers/linear/losses.py defines them.
//
// Order: rows are summed in chunks of a fixed size.
#pragma once

#include <array>

#include "cpu/core/simd.h"
#include "cpu/linear/products.h"

namespace gpusvm::linear {

// The loss, minus its derivative along the shift, and its second derivative.
using LineSums = std::array<double, 3>;

// Arrays of shape (problems, rows). `moved` may be `duals`, if it is not wanted.
struct Trial {
  const double *target, *centre, *cost, *Z, *shift;
  double *moved, *duals, *curvature;
};

using Values = Vec<double>;

// Consecutive rows, one a lane. Those past the end read as zero, and so cost nothing.
struct Lanes {
  Index first, count;

  GPUSVM_INLINE Values read(const double* from) const {
    if (count == kLanes<double>) return load(from + first);
    double padded[kLanes<double>] = {};
    std::copy_n(from + first, count, padded);
    return load(padded);
  }
  GPUSVM_INLINE void write(Values values, double* to) const {
    if (count == kLanes<double>) return values.store_unaligned(to + first);
    double padded[kLanes<double>];
    values.store_unaligned(padded);
    std::copy_n(padded, count, to + first);
  }
};

// Adds up what body(lanes) returns.
template <typename Body>
LineSums sum_lanes(Index begin, Index end, Body&& body) {
  Values sums[3] = {0.0, 0.0, 0.0};
  const auto add = [&](Lanes lanes) __attribute__((always_inline)) {
    const std::array<Values, 3> terms = body(lanes);
    for (int part = 0; part < 3; ++part) sums[part] += terms[part];
  };
  for (; begin + kLanes<double> <= end; begin += kLanes<double>) add({begin, kLanes<double>});
  if (begin < end) add({begin, end - begin});
  return {xsimd::reduce_add(sums[0]), xsimd::reduce_add(sums[1]), xsimd::reduce_add(sums[2])};
}

struct PiecewiseLoss {
  double sigma, epsilon, bound;
  bool regression;

  LineSums operator()(const Trial t, double length, Index begin, Index end) const {
    const Values zero(0.0), tube(epsilon), along(bound), against(regression ? bound : 0);
    const Values sigma(this->sigma), flat(epsilon > 0 ? 0 : HUGE_VAL);
    LineSums sums = sum_lanes(begin, end, [=](Lanes at) __attribute__((always_inline)) {
      const Values shift = at.read(t.shift), z = at.read(t.Z) + length * shift;
      const Values cost = at.read(t.cost), residual = at.read(t.centre) - z;
      const Values free = sigma * (residual - xsimd::clip(residual, -tube, tube));
      const auto negative = at.read(t.target) < zero;
      const Values u = xsimd::clip(free, -xsimd::select(negative, along, against),
                                   xsimd::select(negative, against, along));
      const Values duals = cost * u;
      const Values curvature = xsimd::select((u == free) & (u != flat), sigma * cost, zero);
      at.write(z, t.moved), at.write(duals, t.duals), at.write(curvature, t.curvature);
      return std::array{duals * (free - 0.5 * u), duals * shift, curvature * shift * shift};
    });
    sums[0] /= this->sigma;
    return sums;
  }
};

// Tiny odds are their own logarithm, and their powers would be subnormal, which is slow.
GPUSVM_INLINE Values log_one_plus(Values odds) {
  const Values least(1e-17);
  return xsimd::select(odds < least, odds, xsimd::log1p(xsimd::max(odds, least)));
}

struct LogisticLoss {
  LineSums operator()(const Trial t, double length, Index begin, Index end) const {
    return sum_lanes(begin, end, [=](Lanes at) __attribute__((always_inline)) {
      const Values shift = at.read(t.shift), z = at.read(t.Z) + length * shift;
      const Values cost = at.read(t.cost), target = at.read(t.target), wrong = -target * z;
      const Values odds = VectorMath::exp2(-kLog2e * xsimd::abs(wrong));
      const Values likelier = 1.0 / (1.0 + odds), rarer = odds * likelier;
      const Values duals = cost * target * xsimd::select(wrong > 0.0, likelier, rarer);
      const Values curvature = cost * likelier * rarer;
      at.write(z, t.moved), at.write(duals, t.duals), at.write(curvature, t.curvature);
      const Values value = log_one_plus(odds) + xsimd::max(wrong, Values(0.0));
      return std::array{cost * value, duals * shift, curvature * shift * shift};
    });
  }
};

// One problem, whose classes are `n_rows` apart. `target` is one-hot, and `cost` has one row.
struct MultinomialLoss {
  Index classes, n_rows;

  LineSums operator()(const Trial t, double length, Index begin, Index end) const {
    // Each pass takes the classes in turn through a strip of rows, since a hundred interleaved
    // streams would defeat the prefetcher.
    constexpr Index kStrip = 32 * kLanes<double>;
    const Values zero(0.0);
    LineSums total{};
    for (Index first = begin; first < end; first += kStrip) {
      const Index last = std::min(first + kStrip, end);
      struct Row {
        Values top = -HUGE_VAL, own = 0.0, own_odds = 0.0, other_odds = 0.0, scale = 0.0;
        Values descent = 0.0, mean = 0.0, square = 0.0;  // the last two are moments of the shift
      } strip[kStrip / kLanes<double>];
      const auto each = [&](Index count, auto body) {
        for (Index m = 0; m < count; ++m) {
          Index i = first;
          Row* row = strip;
          for (; i + kLanes<double> <= last; i += kLanes<double>) {
            body(*row++, Lanes{m * n_rows + i, kLanes<double>});
          }
          if (i < last) body(*row, Lanes{m * n_rows + i, last - i});
        }
      };
      each(classes, [=](Row& row, Lanes at) __attribute__((always_inline)) {
        const Values z = at.read(t.Z) + length * at.read(t.shift);
        at.write(z, t.moved);
        row.top = xsimd::max(row.top, z), row.own += at.read(t.target) * z;
      });
      each(classes, [=](Row& row, Lanes at) __attribute__((always_inline)) {
        // Odds below 2^-300 count as that, so that their products stay normal numbers.
        const Values power = xsimd::max(kLog2e * (at.read(t.moved) - row.top), Values(-300.0));
        const Values odds = VectorMath::exp2(power), own = at.read(t.target) * odds;
        at.write(odds, t.curvature);
        row.own_odds += own, row.other_odds += odds - own;
      });
      each(1, [=](Row& row, Lanes at) {
        row.scale = at.read(t.cost) / (row.own_odds + row.other_odds);
      });
      each(classes, [=](Row& row, Lanes at) __attribute__((always_inline)) {
        const Values curvature = row.scale * at.read(t.curvature), shift = at.read(t.shift);
        const Values duals =
            xsimd::select(at.read(t.target) > zero, row.scale * row.other_odds, -curvature);
        at.write(curvature, t.curvature), at.write(duals, t.duals);
        row.descent += duals * shift;
        row.mean += curvature * shift, row.square += curvature * shift * shift;
      });
      const LineSums sums = sum_lanes(first, last, [&](Lanes at) {
        const Row& row = strip[(at.first - first) / kLanes<double>];
        const Values cost = at.read(t.cost), excess = row.other_odds + (row.own_odds - 1.0);
        const Values variance =
            row.square - row.mean * (row.mean / xsimd::max(cost, Values(1e-300)));
        return std::array{cost * (log_one_plus(excess) + (row.top - row.own)), row.descent,
                          xsimd::max(variance, zero)};
      });
      for (int part = 0; part < 3; ++part) total[part] += sums[part];
    }
    return total;
  }
};

// Laid out as the multinomial loss. `centre` is the anchor.
struct CrammerSingerLoss {
  double sigma;
  Index classes, n_rows;

  LineSums operator()(const Trial t, double length, Index begin, Index end) const {
    std::vector<Values> score(classes), point(classes);
    const Values zero(0.0), one(1.0);
    return sum_lanes(begin, end, [&](Lanes at) {
      const auto of = [&](Index m) { return Lanes{at.first + m * n_rows, at.count}; };
      Values top(-HUGE_VAL), level(-HUGE_VAL);
      for (Index m = 0; m < classes; ++m) {
        const Values z = of(m).read(t.Z) + length * of(m).read(t.shift);
        of(m).write(z, t.moved);
        top = xsimd::max(top, score[m] = z - of(m).read(t.target));
      }
      for (Index m = 0; m < classes; ++m) {
        point[m] = of(m).read(t.centre) + sigma * (score[m] - top);
        level = xsimd::max(level, point[m] - one);
      }
      // The level above which the points add up to one (Michelot, 1986).
      for (Values before(HUGE_VAL);;) {
        Values sum = zero, count = zero;
        for (const Values& each : point) {
          sum += xsimd::select(each > level, each, zero);
          count += xsimd::select(each > level, one, zero);
        }
        if (!xsimd::any(count < before)) break;
        level = (sum - one) / count, before = xsimd::min(count, before);
      }
      Values total = zero, used = zero, value = zero, descent = zero, shifts = zero, squares = zero;
      for (Values& u : point) {
        total += u = xsimd::max(u - level, zero);
        used += xsimd::select(u > zero, one, zero);
      }
      const Values cost = at.read(t.cost), weight = xsimd::select(used > one, sigma * cost, zero);
      for (Index m = 0; m < classes; ++m) {
        const Values u = point[m] / total, step = u - of(m).read(t.centre);
        const Values duals = cost * (of(m).read(t.target) - u), shift = of(m).read(t.shift);
        const Values tied = xsimd::select(u > zero, shift, zero);
        of(m).write(duals, t.duals),
            of(m).write(xsimd::select(u > zero, weight, zero), t.curvature);
        value -= duals * score[m] + cost * step * step * (0.5 / sigma), descent += duals * shift;
        shifts += tied, squares += tied * tied;
      }
      return std::array{value, descent,
                        weight * xsimd::max(squares - shifts * shifts / used, zero)};
    });
  }
};

// Fills column k of `sums`, of shape (3, problems), for each problem whose length is a number.
template <typename Loss>
void try_lengths(Job& job, const Loss& loss, const Trial& trial, Index problems, Index n_rows,
                 Index work, const double* lengths, double* sums) {
  const Index chunks = (n_rows + kRowsPerCheck - 1) / kRowsPerCheck;
  std::vector<LineSums> partial(problems * chunks);
  job.parallel_for(partial.size(), work > kTaskWork ? max_threads() : 1, [&](Index task, int) {
    const Index k = task / chunks, chunk = task % chunks, first = k * n_rows;
    if (std::isnan(lengths[k])) return;
    partial[task] = loss(trial, lengths[k], first + n_rows * chunk / chunks,
                         first + n_rows * (chunk + 1) / chunks);
  });
  for (Index k = 0; k < problems; ++k) {
    for (Index part = 0; part < 3 && !std::isnan(lengths[k]); ++part) {
      double& sum = sums[part * problems + k] = 0;
      for (Index chunk = 0; chunk < chunks; ++chunk) sum += partial[k * chunks + chunk][part];
    }
  }
}

}  // namespace gpusvm::linear
