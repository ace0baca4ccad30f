// The kernel cache: which rows to keep, and when reading them beats computing them.
#pragma once

#include "cpu/smo/plan.h"
#include "cpu/smo/row_cache.h"

namespace gpusvm {

// Its members are all data rows, in which case it is shared: it outlasts a call and serves every
// problem of one gamma. Where such rows are too long, a problem opens one over its own rows.
// Whether an entry is read or computed changes no bit, so the choices here affect only the time.
template <typename T>
class KernelCache : public RowCache<T> {
 public:
  using RowCache<T>::capacity, RowCache<T>::find, RowCache<T>::holds_all, RowCache<T>::size;

  void open(const RoundPlan& plan, const Formula& formula, const ConvertedRows<T>& rows,
            RowList members, Index bytes) {
    plan_ = &plan, formula_ = formula, rows_ = &rows, n_ = members.count;
    spent_ = 0, n_added_ = 0;
    this->reset(members, bytes);
  }

  bool serves(double gamma, const ConvertedRows<T>& rows) const {
    return capacity() && rows_ == &rows && formula_.gamma == gamma;
  }
  bool is_complete() const { return size() == n_; }
  bool can_grow() const { return holds_all() && !is_complete(); }  // to hold all rows
  Index length() const { return round_up(n_, kWidth<T>); }

  // Whether reading a row beats computing `count` of its entries.
  bool beats(Index count) const { return n_ * plan_->read_cost < count * rows_->cost; }

  // Whether `count` rows can be held at once, and rows have not kept displacing each other.
  bool has_room_for(Index count) const {
    return holds_all() || (count <= capacity() && 2 * n_added_ <= 3 * capacity());
  }

  // `wanted` lists members by position. They must fit.
  void add(Team& team, RowList wanted) {
    const Index count = this->fill(team, formula_, *rows_, wanted, plan_->mirror);
    n_added_ += count;
    // However few the rows, adding them takes a pass over all the data.
    if (count && plan_->caches_any_row) {
      charge_toward_full_cache(team, (rows_->sparse ? 40.0 : 12.0) * n_);
    }
  }

  // Notes entries about to be computed for one use. Once those have cost as much as all the absent
  // rows would, adds them all: at worst twice the cost of the best choice.
  void charge_toward_full_cache(Team& team, double entries) {
    if (can_grow() && (spent_ += entries * rows_->cost) >= cost_to_complete()) {
      add(team, {nullptr, 0, n_});
    }
  }

  // Adds all rows now, if that is cheaper than adding `count` a few at a time. Those would compute
  // each entry twice, or gather it from scattered places.
  void expect(Team& team, Index count) {
    const double cost = rows_->cost, gathering = cost / 2 + plan_->store_cost;
    const double each = (rows_->sparse ? cost : std::min(cost, gathering)) + plan_->store_cost;
    if (each * count * n_ >= cost_to_complete()) add(team, {nullptr, 0, n_});
  }

  // out[i] = sum over j of K(rows[i], columns[j]) * weights[j], if cached rows are the cheaper way.
  bool multiply(Team& team, RowList rows, RowList columns, const double* weights, double* out,
                bool may_add) {
    Index absent = 0, distinct = 0;
    for (Index j = 0; j < columns.count; ++j) absent += !find(columns[j]);
    for (Index i = 0; i < rows.count; ++i) distinct += i == 0 || rows[i] != rows[i - 1];
    if (absent && !(may_add && plan_->caches_any_row)) return false;
    // A row that is added now is likely to save being computed again, so it counts by half.
    const double adding = (0.5 * rows_->cost + plan_->store_cost) * absent;
    const double cost = (adding + plan_->read_cost * columns.count) * n_;
    if (cost > double(distinct) * columns.count * rows_->cost ||
        (!holds_all() && columns.count > capacity())) {
      return false;
    }
    if (absent) add(team, columns);
    std::vector<const T*> lines(columns.count);
    for (Index j = 0; j < columns.count; ++j) lines[j] = find(columns[j]);
    std::vector<double> totals(length());
    sum_stored_rows(team, lines, {weights, weights + columns.count}, length(), totals.data());
    for (Index i = 0; i < rows.count; ++i) out[i] = totals[rows[i]];
    return true;
  }

 private:
  double cost_to_complete() const {
    const double absent = n_ - size(), computed = rows_->sparse ? n_ : absent / 2;
    return absent * (computed * rows_->cost + n_ * plan_->store_cost);
  }

  const RoundPlan* plan_ = nullptr;
  Formula formula_{};
  const ConvertedRows<T>* rows_ = nullptr;
  Index n_ = 0, n_added_ = 0;
  double spent_ = 0;
};

}  // namespace gpusvm
