// `DualSource.product`: out[i] = sum over j of K(rows[i], columns[j]) weights[j], for each problem.
#pragma once

#include <deque>

#include "cpu/smo/kernel_cache.h"
#include "cpu/tiles/collapsed.h"

namespace gpusvm {

struct RaggedProduct {
  RowList rows, columns;
  const double* weights;
  double gamma;
  double* out;
};

// The list without its repeats, which are neighbours; `position` maps each member to its place.
inline void distinct_rows(RowList list, std::vector<std::int32_t>& rows,
                          std::vector<std::int32_t>& position) {
  rows.clear(), position.resize(list.count);
  for (Index i = 0; i < list.count; ++i) {
    if (i == 0 || list[i] != list[i - 1]) rows.push_back(std::int32_t(list[i]));
    position[i] = std::int32_t(rows.size()) - 1;
  }
}

// The product for a precomputed matrix, from its own entries, in float64. It reads row by row.
inline void look_up_product(Team& team, const BorrowedMatrix& K, const RaggedProduct& product) {
  if (const Index all = K.n_rows; product.rows.listed && 3 * product.rows.count > all) {
    std::vector<double> sums(all);  // whole rows are quicker to read than a third of their entries
    look_up_product(team, K, {{nullptr, 0, all}, product.columns, product.weights, 0, sums.data()});
    for (Index i = 0; i < product.rows.count; ++i) product.out[i] = sums[product.rows[i]];
    return;
  }
  const Index n = product.rows.count, n_columns = product.columns.count;
  const int threads = team.threads_for(double(n) * n_columns, 0);
  const Index step = round_up(ceil_div(n + 1, threads), 8);
  std::fill_n(product.out, n, 0.0);
  team.job.parallel_for(ceil_div(n, step), threads, [&](Index task, int) {
    const RowList part = product.rows.part(task * step, step);
    double* __restrict out = product.out + task * step;
    K.typed([&](auto* entries) {
      constexpr int kAtOnce = 8;  // rows, which keeps that many streams from memory in flight
      for (Index j = 0; j < n_columns && (j % 512 || !team.job.stopped()); j += kAtOnce) {
        decltype(entries) lines[kAtOnce];
        double weights[kAtOnce];
        for (int r = 0; r < kAtOnce; ++r) {
          lines[r] = entries + product.columns[std::min(j + r, n_columns - 1)] * K.n_features;
          weights[r] = j + r < n_columns ? product.weights[j + r] : 0;
        }
        const auto add = [&](auto&& place) {
#pragma omp simd
          for (Index i = 0; i < part.count; ++i) {
            double sum = 0;
#pragma GCC unroll 8
            for (int r = 0; r < kAtOnce; ++r) sum += weights[r] * lines[r][place(i)];
            out[i] += sum;
          }
        };
        part.listed ? add([&](Index i) { return part.listed[part.first + i]; })
                    : add([&](Index i) { return part.first + i; });
      }
    });
  });
}

// One product, computed by tiles. Its distinct rows take the lanes, in groups.
template <typename T>
class TiledProduct {
 public:
  explicit TiledProduct(const RaggedProduct& product)
      : product_(product), columns_(product.columns), weights_(product.weights) {
    distinct_rows(product.rows, lanes_, position_);
    totals_.resize(round_up(lanes_.size(), W));
  }

  // If many rows are columns too, as in a start or a recheck, puts those first on both sides, so
  // that each pair of them is computed once. `place` is scratch, all -1, for each row.
  bool use_symmetry(Index group, std::vector<std::int32_t>& place) {
    const Index n = Index(lanes_.size());
    if (n < 2 * group) return false;
    std::vector<char> is_column(n);
    for (Index i = 0; i < n; ++i) place[lanes_[i]] = std::int32_t(i);
    for (Index j = 0; j < columns_.count; ++j) {
      if (place[columns_[j]] >= 0) is_column[place[columns_[j]]] = true;
    }
    const Index both = std::count(is_column.begin(), is_column.end(), true) / group * group;
    if (3 * both > n) reorder(is_column, both, place);
    for (const std::int32_t row : lanes_) place[row] = -1;
    // Each strip of groups has sums of its own, added up in order, whatever thread made them.
    mirrored_.assign(std::min(n_both_ / group, kStrips), std::vector<double>(n_both_));
    return n_both_;
  }

  double entries() const {
    return double(lanes_.size()) * columns_.count - 0.5 * n_both_ * n_both_;
  }

  // Divides the lanes into tasks, each a strip or else a group of `step`, and returns their number.
  Index divide(Index step) {
    step_ = step;
    return Index(mirrored_.size()) + ceil_div(Index(lanes_.size()) - n_both_, step);
  }
  Index n_lanes() const { return Index(lanes_.size()); }

  void run(Index task, Job& job, Formula formula, const ConvertedRows<T>& rows,
           Workspace<T>& room) {
    const Index strips = Index(mirrored_.size()), group = group_rows(rows);
    formula.gamma = product_.gamma;
    if (task >= strips) {
      return sum_group(n_both_ + (task - strips) * step_, step_, nullptr, job, formula, rows, room);
    }
    for (Index first = task * group; first < n_both_ && !job.stopped(); first += strips * group) {
      sum_group(first, group, mirrored_[task].data(), job, formula, rows, room);
    }
  }

  void finish() {
    for (const auto& sums : mirrored_) add_lanes(sums.data(), n_both_, totals_.data());
    for (Index i = 0; i < product_.rows.count; ++i) product_.out[i] = totals_[position_[i]];
  }

 private:
  static constexpr int W = kWidth<T>;
  static constexpr Index kStrips = 64;

  void reorder(const std::vector<char>& is_column, Index both, std::vector<std::int32_t>& place) {
    const std::vector<std::int32_t> before = lanes_;
    std::vector<std::int32_t> moved_to(before.size());
    for (Index i = 0, later = both; i < Index(before.size()); ++i) {
      const bool leads = is_column[i] && n_both_ < both;
      moved_to[i] = std::int32_t(leads ? n_both_++ : later++);
      lanes_[moved_to[i]] = before[i], place[before[i]] = leads ? moved_to[i] : -1;
    }
    for (std::int32_t& at : position_) at = moved_to[at];
    own_columns_.assign(lanes_.begin(), lanes_.begin() + both), own_weights_.assign(both, 0);
    for (Index j = 0; j < columns_.count; ++j) {
      if (place[columns_[j]] >= 0) {
        own_weights_[place[columns_[j]]] += weights_[j];
      } else {
        own_columns_.push_back(std::int32_t(columns_[j])), own_weights_.push_back(weights_[j]);
      }
    }
    columns_ = list_of(own_columns_), weights_ = own_weights_.data();
  }

  // Given `mirrored`, the group skips the columns before its own, and serves those after it.
  void sum_group(Index first, Index count, double* mirrored, Job& job, const Formula& formula,
                 const ConvertedRows<T>& rows, Workspace<T>& room) {
    const PanelGroup<T> group(rows, *rows.matrix, list_of(lanes_).part(first, count), room);
    const Index begin = mirrored ? first : 0;
    T weights[kTileRows], own[kGroup * W];
    if (mirrored) std::copy_n(weights_ + first, count, own);
    Vec<T> across[kTileRows];
    for (Index j = begin; j < columns_.count; j += kTileRows) {
      if ((j - begin) % 4096 == 0 && job.stopped()) return;
      const RowList ids = columns_.part(j, kTileRows);
      std::copy_n(weights_ + j, ids.count, weights);
      const Index from = std::max<Index>(first + count - j, 0);
      const Index to = mirrored ? std::min(ids.count, n_both_ - j) : 0;
      group.for_tiles(formula, rows, ids, room, [&](int p, const Tile<T>& tile) {
        const Index lane = first + p * W;
        add_weighted(weights, ids.count, [&](Index r) { return tile.values[r]; }, &totals_[lane]);
        for (Index r = from; r < to; ++r) {
          Vec<T> sum = p ? across[r] : Vec<T>(0);
#pragma GCC unroll 3
          for (int at = 0; at < W; at += kLanes<T>) {
            sum = xsimd::fma(load(tile.values[r] + at), load(own + p * W + at), sum);
          }
          across[r] = sum;
        }
      });
      for (Index r = from; r < to; ++r) mirrored[j + r] += xsimd::reduce_add(across[r]);
    }
  }

  const RaggedProduct& product_;
  RowList columns_;
  const double* weights_;
  Index n_both_ = 0, step_ = 0;
  std::vector<std::int32_t> lanes_, position_, own_columns_;
  std::vector<double> totals_, own_weights_;
  std::vector<std::vector<double>> mirrored_;
};

template <typename T>
void charge_products(Team& team, const ConvertedRows<T>& rows, KernelCache<T>& cache,
                     const std::vector<RaggedProduct>& products) {
  for (const RaggedProduct& product : products) {
    if (!cache.serves(product.gamma, rows)) continue;
    cache.charge_toward_full_cache(team, double(product.rows.count) * product.columns.count);
  }
}

template <typename T>
void ragged_products(Job& job, const Formula& formula, const ConvertedRows<T>& rows,
                     KernelCache<T>& cache, const std::vector<RaggedProduct>& products,
                     bool symmetric) {
  Team team(job, max_threads());
  if (formula.kind == kPrecomputed) {
    for (const RaggedProduct& product : products) look_up_product(team, *rows.matrix, product);
    return;
  }
  if (formula.kind == kLinear) {
    CollapsedRows<T> sum(rows);
    for (const RaggedProduct& product : products) {
      sum.assign(product.columns, [&](Index j) { return product.weights[j]; });
      sum.products(job, threads_for(8.0 * product.rows.count, rows.cost), product.rows,
                   product.out);
    }
    return;
  }
  charge_products(team, rows, cache, products);
  std::vector<std::int32_t> place(symmetric ? rows.matrix->n_rows : 0, -1);
  std::deque<TiledProduct<T>> tiled;
  std::vector<std::pair<TiledProduct<T>*, Index>> tasks;
  double entries = 0;
  for (const RaggedProduct& product : products) {
    if (product.columns.count == 0) continue;
    TiledProduct<T>& own = tiled.emplace_back(product);
    // Symmetry changes the order of the sums, so it must not depend on what is cached.
    if (!(symmetric && own.use_symmetry(group_rows(rows), place)) &&
        cache.serves(product.gamma, rows) &&
        cache.multiply(team, product.rows, product.columns, product.weights, product.out,
                       products.size() == 1)) {
      tiled.pop_back();
      continue;
    }
    const Index count = own.divide(task_rows(rows, own.n_lanes() * products.size(), team.size()));
    for (Index task = 0; task < count; ++task) tasks.push_back({&own, task});
    entries += own.entries();
  }
  job.parallel_for(Index(tasks.size()), threads_for(entries, rows.cost), [&](Index t, int thread) {
    tasks[t].first->run(tasks[t].second, job, formula, rows, team.rooms[thread]);
  });
  for (TiledProduct<T>& own : tiled) own.finish();
}

}  // namespace gpusvm
