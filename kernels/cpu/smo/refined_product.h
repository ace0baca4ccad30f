// `RefiningSource.refined_product`: an RBF product from float32 entries, less most of their error.
//
// For any c, and q = K / c, K = c (q - 1 - log q) + c (1 + log q). The first part is flat at q = 1,
// so a relative error u in K changes it by only u |K - c|. The second is linear in the squared
// distance, so its weighted sum comes in float64 from the columns' weighted sum, with no entries.
// Wide rows are all about equally far apart, and a typical entry as c removes most of the error.
#pragma once

#include <numeric>

#include "cpu/smo/products.h"

namespace gpusvm {

// An entry's relative error, with its part in a sum, is `base + slope * norm` units of float32's
// eps at the mean of its two rows' squared norms.
struct EntryError {
  double base, slope;
};

// For dense rows, whose entries have the same bits whether they are read or computed.
class RefinedProduct {
 public:
  RefinedProduct(const RaggedProduct& product, EntryError error, const RowStore& store,
                 const ConvertedRows<float>& rows)
      : product_(product),
        error_(error),
        store_(store),
        rows_(rows),
        // Then no entry is under exp(-60), and so none has been flushed to zero.
        takes_logs_(product.gamma * store.radius <= 15),
        weight_of_(store.matrix.n_rows),
        weighted_row_(rows.n_features) {
    for (Index j = 0; j < product.columns.count; ++j) {
      weight_of_[product.columns[j]] += product.weights[j];
    }
    for (const double weight : weight_of_) unit_ += std::abs(weight);
    std::vector<double> x(rows.n_features);
    for (std::int32_t row = 0; row < store.matrix.n_rows; ++row) {
      const double weight = weight_of_[row], norm = store.norms[row];
      if (weight == 0) continue;
      columns_.push_back(row), weights_.push_back(float(weight / unit_));
      column_units_.push_back(float(error.slope * norm / 2));
      if (!takes_logs_) continue;
      weight_sum_ += weight, weighted_norm_ += weight * norm;
      mean_norm_ += std::abs(weight) / unit_ * norm;
      store.matrix.centred(row, rows.centre, x.data());
      for (Index f = 0; f < rows.n_features; ++f) weighted_row_[f] += weight * x[f];
    }
    weights_.resize(round_up(Index(columns_.size()), W)), column_units_.resize(weights_.size());
  }

  // Writes the product's `out`, and a bound on each one's error. `cache` may be null.
  void run(Team& team, Formula formula, const KernelCache<float>* cache, double* bounds) const {
    if (columns_.empty()) return;
    formula.gamma = product_.gamma;
    std::vector<std::int32_t> distinct, position, order;
    distinct_rows(product_.rows, distinct, position);
    const Index n = Index(distinct.size()), length = Index(weights_.size());
    const auto cached = [&](Index i) { return cache ? cache->find(distinct[i]) : nullptr; };
    order.resize(n), std::iota(order.begin(), order.end(), 0);
    const Index absent = order.end() - std::stable_partition(order.begin(), order.end(), cached);
    PanelSet<float> lanes;
    if (absent) lanes.assign(rows_, list_of(columns_), team.job, team.size());

    std::vector<Bounded> sums(n);
    const int threads = team.threads_for(double(n) * length, 1 + rows_.cost * absent / (n + 1));
    team.job.parallel_for(ceil_div(n, kTileRows), threads, [&](Index task, int thread) {
      const RowList part = list_of(order).part(task * kTileRows, kTileRows);
      std::vector<std::int32_t> ids;
      for (Index r = 0; r < part.count; ++r) {
        if (!cached(part[r])) ids.push_back(distinct[part[r]]);
      }
      // A line for each computed row, and one more for those that are read.
      std::vector<float> lines((ids.size() + 1) * length, 1.0f);
      if (!ids.empty()) compute(formula, lanes, list_of(ids), team.rooms[thread], &lines[length]);
      std::vector<double> x(rows_.n_features);
      for (Index r = 0, computed = 0; r < part.count; ++r) {
        const float* stored = cached(part[r]);
        if (stored) gather(stored, columns_, lines.data());
        float* line = &lines[stored ? 0 : ++computed * length];
        sums[part[r]] = sum_line(distinct[part[r]], line, x.data());
      }
    });
    for (Index i = 0; i < product_.rows.count; ++i) {
      product_.out[i] = sums[position[i]].value, bounds[i] = sums[position[i]].bound;
    }
  }

 private:
  static constexpr int W = kWidth<float>, L = kLanes<float>;
  using V = Vec<float>;

  struct Bounded {
    double value, bound;
  };

  void compute(const Formula& formula, const PanelSet<float>& lanes, RowList ids,
               Workspace<float>& room, float* lines) const {
    for (Index first = 0; first < lanes.size(); first += kGroup) {
      PanelGroup<float> group;
      for (; group.size < std::min<Index>(kGroup, lanes.size() - first); ++group.size) {
        group.panels[group.size] = lanes.packed(first + group.size);
      }
      group.for_tiles(formula, rows_, ids, room, [&](int p, const Tile<float>& tile) {
        for (Index r = 0; r < ids.count; ++r) {
          std::copy_n(tile.values[r], W, lines + (r * lanes.size() + first + p) * W);
        }
      });
    }
  }

  // `line` holds the row's entries, and is changed. `x` has room for a row.
  Bounded sum_line(std::int32_t row, float* line, double* x) const {
    const double norm = store_.norms[row], gamma = product_.gamma, own = weight_of_[row];
    const float inverse = takes_logs_ ? float(std::exp(gamma * (norm + mean_norm_))) : 1;
    const double c = 1.0 / inverse;
    std::fill(line + columns_.size(), line + weights_.size(), float(c));
    // The row's own entry is exactly 1, so here it gets the value that adds nothing.
    if (own != 0) {
      const auto place = std::lower_bound(columns_.begin(), columns_.end(), row);
      line[place - columns_.begin()] = takes_logs_ ? float(c) : 0;
    }
    const V row_units(float(error_.base + error_.slope * norm / 2));
    double totals[2 * L] = {};
    for (std::size_t first = 0; first < weights_.size(); first += W) {
      V sum(0), bound(0);
#pragma GCC unroll 3
      for (std::size_t j = first; j < first + W; j += L) {
        const V q = load(line + j) * inverse, weight = load(&weights_[j]);
        const V units = row_units + load(&column_units_[j]);
        const V term = takes_logs_ ? q - 1 - xsimd::log(q) : q;
        // The 1e-3 covers the second order in u, and float64's rounding. The last part is for the
        // logarithm and the sums, where they outgrow what `base` allows in proportion to q - 1.
        const V error = takes_logs_ ? (xsimd::abs(q - 1) + 1e-3f) * units + 10 * term : q * units;
        sum = xsimd::fma(weight, term, sum), bound = xsimd::fma(xsimd::abs(weight), error, bound);
      }
      alignas(64) float both[2 * L];
      sum.store_aligned(both), bound.store_aligned(both + L);
      add_lanes(both, 2 * L, totals);
    }
    double value = c * unit_ * std::accumulate(totals, totals + L, 0.0) + own;
    if (takes_logs_) {
      store_.matrix.centred(row, rows_.centre, x);
      double dot = 0;
#pragma omp simd reduction(+ : dot)
      for (Index f = 0; f < rows_.n_features; ++f) dot += x[f] * weighted_row_[f];
      const double logs = gamma * (2 * dot - weight_sum_ * norm - weighted_norm_);
      value += c * ((weight_sum_ - own) * (1 - std::log(c)) + logs);
    }
    return {value, 0x1p-24 * c * unit_ * std::accumulate(totals + L, totals + 2 * L, 0.0)};
  }

  const RaggedProduct& product_;
  const EntryError error_;
  const RowStore& store_;
  const ConvertedRows<float>& rows_;
  const bool takes_logs_;
  std::vector<double> weight_of_;  // each data row
  // The rows with a weight. Those are in units of their absolute sum, so that nothing overflows.
  std::vector<std::int32_t> columns_;
  std::vector<float> weights_, column_units_;
  double unit_ = 0, mean_norm_ = 0, weight_sum_ = 0, weighted_norm_ = 0;
  std::vector<double> weighted_row_;
};

}  // namespace gpusvm
