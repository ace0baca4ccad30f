// Whole rows of the kernel matrix, which outlast a call and serve every problem over the data.
#pragma once

#include "cpu/smo/row_cache.h"

namespace gpusvm {

// Rows that keep displacing each other are all given up. Whether an entry is read or computed
// changes no bit, so the choices here affect only the time.
template <typename T>
class SharedRows {
 public:
  void open(const Formula& formula, const Rows<T>& rows, Index bytes) {
    formula_ = formula, rows_ = &rows;
    open_ = rows.cost > kNarrowCost && bytes >= n() * n() * Index(sizeof(T)) / 8;
    cache_.reset({nullptr, 0, n()}, open_ ? bytes : 0);
  }

  bool serves(double gamma, const Rows<T>& rows) const {
    return rows_ == &rows && formula_.gamma == gamma;
  }
  bool is_empty() const { return !cache_.size(); }
  bool is_complete() const { return open_ && cache_.size() == n(); }
  Index bytes() const { return cache_.bytes(); }
  const T* find(Index row) const { return cache_.find(row); }

  // Whether reading a whole row beats computing `count` of its entries.
  bool beats(Index count) const { return n() * kReadCost < count * rows_->cost; }

  // Whether `count` rows can be held at once; if not, none are kept.
  bool make_sure_of(Index count) {
    const Index capacity = cache_.capacity();
    if (open_ && !cache_.holds_all() && (count > capacity || 2 * n_added_ > 3 * capacity)) {
      cache_ = {}, open_ = false;
    }
    return open_;
  }

  void add(Team& team, RowList wanted) {
    const Index count = cache_.fill(team, formula_, *rows_, wanted);
    n_added_ += count;
    // However few the rows, adding them takes a pass over all the data.
    if (count) rent(team, (rows_->sparse ? 40.0 : 12.0) * n());
  }

  // Notes entries about to be computed for one use. Once those cost as much as all the rows would,
  // adds them all.
  void rent(Team& team, double entries) {
    if (!open_ || !cache_.holds_all() || is_complete()) return;
    rent_ += entries * rows_->cost;
    const double absent = n() - cache_.size(), computed = rows_->sparse ? n() : absent / 2;
    if (rent_ >= absent * (computed * rows_->cost + n() * kStoreCost)) add(team, {nullptr, 0, n()});
  }

  // out[i] = sum over j of K(rows[i], columns[j]) * weights[j], if whole rows are the cheaper way.
  bool multiply(Team& team, RowList rows, RowList columns, const double* weights, double* out,
                bool may_add) {
    if (!open_ || !columns.count) return false;
    Index absent = 0, distinct = 0;
    for (Index j = 0; j < columns.count; ++j) absent += !find(columns[j]);
    for (Index i = 0; i < rows.count; ++i) distinct += i == 0 || rows[i] != rows[i - 1];
    if (absent && !(may_add && rows_->cost > kStoreCost)) return false;
    // A row that is added now is likely to save being computed again, so it counts by half.
    const double adding = (0.5 * rows_->cost + kStoreCost) * absent;
    const double cost = (adding + double(kReadCost) * columns.count) * n();
    if (cost > double(distinct) * columns.count * rows_->cost ||
        (!cache_.holds_all() && columns.count > cache_.capacity())) {
      return false;
    }
    if (absent) add(team, columns);
    std::vector<const T*> lines(columns.count);
    for (Index j = 0; j < columns.count; ++j) lines[j] = find(columns[j]);
    std::vector<double> totals(round_up(n(), kWidth<T>));
    sum_stored_rows(team, lines, {weights, weights + columns.count}, Index(totals.size()),
                    totals.data());
    for (Index i = 0; i < rows.count; ++i) out[i] = totals[rows[i]];
    return true;
  }

 private:
  Index n() const { return rows_->matrix->n_rows; }

  Formula formula_{};
  const Rows<T>* rows_ = nullptr;
  bool open_ = false;
  double rent_ = 0;
  Index n_added_ = 0;
  RowCache<T> cache_;
};

}  // namespace gpusvm
