// Training rows with their stored kernel values, and the sharing of problems among threads.
#pragma once

#include <stdexcept>

#include "cpu/smo/refined_product.h"
#include "cpu/smo/rounded_rows.h"
#include "cpu/smo/rounds.h"

namespace gpusvm {

// One call at a time.
class DualSource {
 public:
  DualSource(const Formula& formula, RowStore& store) : formula_(formula), store_(store) {}

  void set_plan(const RoundPlan& plan, Index cache_bytes) {
    plan_ = plan, cache_bytes_ = cache_bytes;
    plan_.collapse &= formula_.kind == kLinear;
  }

  void multiply(Job& job, Accuracy accuracy, const std::vector<RaggedProduct>& products) {
    if (accuracy == kDouble && multiply_on_some_rows(job, products)) return;
    with_rows(accuracy, [&](const auto& rows) {
      // Only a start comes before the first rounds, and they will want its rows.
      if (!opened_for_ && !products.empty()) open_for_start(job, rows, products);
      // Reading stored rows is quicker still, except in a recheck, which seldom has any.
      const bool symmetric = accuracy > kSingle || !plan_.caches;
      ragged_products(job, formula_, rows, shared(rows), products, symmetric);
    });
    if (job.stopped()) forget();
  }

  bool can_refine() const { return formula_.kind == kRbf && !store_.sparse; }

  const RoundedRows& rounded() {
    if (!can_round()) throw std::invalid_argument("these rows cannot be rounded to 16 bits");
    if (!rounded_) rounded_ = std::make_unique<RoundedRows>(store_);
    return *rounded_;
  }
  bool can_round() const {
    return can_refine() && has_integer_points() && store_.radius > 1e-18 && store_.radius < 1e18 &&
           n_features() <= 1 << 16;
  }
  Index n_features() const { return store_.matrix.n_features; }

  void refine(Job& job, const RaggedProduct& product, EntryError error, double* bounds) {
    const ConvertedRows<float>& rows = store_.single();
    Team team(job, max_threads());
    const KernelCache<float>& cache = shared(rows);
    RefinedProduct(product, error, store_, rows)
        .run(team, formula_, cache.serves(product.gamma, rows) ? &cache : nullptr, bounds);
  }

  void advance(Job& job, Accuracy accuracy, const std::vector<DualProblem>& problems,
               Index* steps) {
    std::vector<Index> order;
    for (Index p = 0; p < Index(problems.size()); ++p) {
      if (problems[p].max_steps > 0) order.push_back(p);
    }
    if (order.empty()) return;
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return problems[a].size() > problems[b].size(); });
    with_rows(accuracy, [&](const auto& rows) {
      open(rows, problems[order[0]].gamma);
      advance_all(job, rows, problems, order, steps);
    });
    if (job.stopped()) forget();
  }

 private:
  template <typename Body>
  void with_rows(Accuracy accuracy, Body&& body) {
    accuracy == kRounded ? body(rounded().rows) : store_.with_rows(accuracy, body);
  }

  // A recheck in float64 touches few rows, so it converts only those, until that has cost as much
  // as converting all would. The bits are the same.
  bool multiply_on_some_rows(Job& job, std::vector<RaggedProduct> products) {
    const Index n = store_.matrix.n_rows;
    if (n_converted_ >= n || !store_.lacks_dense_doubles()) return false;
    std::vector<std::int32_t> place(n, -1), used;
    std::deque<std::vector<std::int32_t>> lists;
    for (RaggedProduct& product : products) {
      for (RowList* list : {&product.rows, &product.columns}) {
        auto& renumbered = lists.emplace_back(list->count);
        for (Index i = 0; i < list->count; ++i) {
          const std::int32_t row = std::int32_t((*list)[i]);
          if (place[row] < 0) place[row] = std::int32_t(used.size()), used.push_back(row);
          renumbered[i] = place[row];
        }
        *list = list_of(renumbered);
      }
    }
    if ((n_converted_ += Index(used.size())) >= n) return false;
    KernelCache<double> none;
    ragged_products(job, formula_, store_.some_doubles(list_of(used)), none, products, true);
    return true;
  }

  template <typename T>
  KernelCache<T>& shared(const ConvertedRows<T>&) {
    return shared_;
  }

  // Rows are shared in one precision and for one gamma at a time.
  template <typename T>
  void open(const ConvertedRows<T>& rows, double gamma) {
    if (opened_for_ == &rows && gamma_ == gamma) return;
    forget(), opened_for_ = &rows, gamma_ = gamma;
    const Index n = store_.matrix.n_rows;
    if (cache_bytes_ < plan_.shared_if_fits * n * n * sizeof(T)) return;
    const Formula own{formula_.kind, gamma, formula_.coef0, formula_.degree};
    shared(rows).open(plan_, own, rows, {nullptr, 0, n}, cache_bytes_);
  }

  // The rounds that follow a batch's start take about as many entries again.
  template <typename T>
  void open_for_start(Job& job, const ConvertedRows<T>& rows,
                      const std::vector<RaggedProduct>& products) {
    open(rows, products[0].gamma);
    if (products.size() == 1 || formula_.kind == kLinear) return;
    Team team(job, max_threads());
    charge_products(team, rows, shared(rows), products);
  }

  void forget() { shared_ = {}, opened_for_ = nullptr; }

  // Problems go to separate threads while there are enough of like size; the others, largest
  // first, get all threads each. The bits are the same either way.
  template <typename T>
  void advance_all(Job& job, const ConvertedRows<T>& rows, const std::vector<DualProblem>& problems,
                   const std::vector<Index>& order, Index* steps) {
    const auto cost = [&](Index p) { return std::pow(problems[p].size(), 2.0); };
    double remaining = 0, entries = 0;
    for (const Index p : order) {
      remaining += cost(p);
      if (!shared(rows).serves(problems[p].gamma, rows)) continue;
      // A guess at what it would compute alone: a triangle, or the rows of some variables. Sparse
      // rows have no triangle, and are costly enough to recheck that their entries count twice.
      const double size = problems[p].size();
      entries += size * (rows.sparse ? 2 * std::min(size, 700 + 0.15 * size)
                                     : std::min(0.6 * size, 700 + 0.15 * size));
    }
    const int threads = threads_for(remaining, rows.cost);
    const bool alone = order.size() == 1;
    if (!alone && entries) {
      Team team(job, threads);
      shared(rows).charge_toward_full_cache(team, entries);
    }

    std::size_t next = 0;
    if (threads > 1) {
      Rounds<T> rounds(job, threads, plan_, formula_, rows, shared(rows), alone);
      for (; next < order.size(); ++next) {
        const Index p = order[next];
        const bool large =
            problems[p].size() > plan_.whole_variables && cost(p) * threads >= 0.8 * remaining;
        if (!large && next + 1 < order.size()) break;
        steps[p] = rounds.advance(problems[p], cache_bytes_);
        remaining -= cost(p);
      }
    }
    const Index count = Index(order.size() - next);
    std::vector<std::unique_ptr<Rounds<T>>> workers(threads);
    job.parallel_for(count, threads, [&](Index task, int thread) {
      auto& worker = workers[thread];
      if (!worker) {
        worker = std::make_unique<Rounds<T>>(job, 1, plan_, formula_, rows, shared(rows), alone);
      }
      const Index p = order[next + task], kept = shared(rows).bytes();
      const Index bytes = kept + (cache_bytes_ - kept) / std::min<Index>(threads, count);
      steps[p] = worker->advance(problems[p], bytes);
    });
  }

  const Formula formula_;
  RoundPlan plan_{};
  RowStore& store_;
  std::unique_ptr<RoundedRows> rounded_;
  Index cache_bytes_ = 0;
  const void* opened_for_ = nullptr;  // the converted rows, which stand for a precision
  double gamma_ = 0;
  Index n_converted_ = 0;
  struct : KernelCache<float>, KernelCache<double> {
  } shared_;
};

}  // namespace gpusvm
