// Under the linear kernel a weighted sum of rows is one vector, so K v costs a pass, not a block.
#pragma once

#include "cpu/core/rows.h"

namespace gpusvm {

template <typename T>
class CollapsedRows {
 public:
  explicit CollapsedRows(const ConvertedRows<T>& rows) : rows_(rows) {}

  // Becomes the sum over j of weight(j) times row ids[j].
  template <typename Weight>
  void assign(RowList ids, Weight&& weight) {
    const Index d = rows_.n_features;
    if (!sum_.data()) sum_ = Buffer<double>::zeros(d);
    if (!rows_.sparse) std::fill_n(sum_.data(), d, 0.0);
    for (const std::int32_t f : used_) sum_[f] = 0;
    used_.clear();
    double* __restrict sum = sum_.data();
    for (Index j = 0; j < ids.count; ++j) {
      const double factor = weight(j);
      if (rows_.sparse) {
        for (Index k = rows_.starts[ids[j]]; k < rows_.starts[ids[j] + 1]; ++k) {
          sum[rows_.indices[k]] += factor * rows_.values[k], used_.push_back(rows_.indices[k]);
        }
      } else {
        const T* __restrict row = rows_.values + ids[j] * d;
        for (Index f = 0; f < d; ++f) sum[f] += factor * row[f];
      }
    }
  }

  // out[i] = row ids[i] times the sum.
  void products(Job& job, int threads, RowList ids, double* out) const {
    constexpr Index kStep = 1024;
    job.parallel_for(ceil_div(ids.count, kStep), threads, [&](Index task, int) {
      const Index end = std::min(ids.count, (task + 1) * kStep);
      for (Index i = task * kStep; i < end; ++i) out[i] = dot(ids[i]);
    });
  }

 private:
  double dot(Index id) const {
    const double* sum = sum_.data();
    double total = 0;
    if (rows_.sparse) {
      for (Index k = rows_.starts[id]; k < rows_.starts[id + 1]; ++k) {
        total += sum[rows_.indices[k]] * rows_.values[k];
      }
      return total;
    }
    const T* row = rows_.values + id * rows_.n_features;
#pragma omp simd reduction(+ : total)
    for (Index f = 0; f < rows_.n_features; ++f) total += sum[f] * row[f];
    return total;
  }

  const ConvertedRows<T>& rows_;
  Buffer<double> sum_;
  std::vector<std::int32_t> used_;  // features of sparse rows, to be cleared
};

}  // namespace gpusvm
