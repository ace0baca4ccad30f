// One-vs-one bookkeeping for one row, as `VoteCounter` in gpusvm/backends/protocol.py defines it.
#pragma once

#include <vector>

#include "cpu/core/simd.h"

namespace gpusvm {

// From the sums over each of k classes, for each of the others, to the pairs' values.
template <typename Sum, typename T>
void join_pairs(const Sum* sums, Index k, const T* intercept, T* __restrict values) {
  for (Index i = 0; i + 1 < k; ++i) {
    const Sum *first = sums + i * (k - 1) - 1, *second = sums + i;
    for (Index j = i + 1; j < k; ++j) *values++ = T(first[j] + second[j * (k - 1)]) + *intercept++;
  }
}

// totals[c] = the sum of share(value, i, j) over the pairs that class c leads, less that over
// the pairs that it follows.
template <typename T, typename Share>
GPUSVM_INLINE void balance(const T* values, Index k, Share&& share, T* __restrict totals) {
  std::fill_n(totals, k, T(0));
  for (Index i = 0; i + 1 < k; values += k - 1 - i, ++i) {
    T own = 0;
#pragma omp simd reduction(+ : own)
    for (Index j = i + 1; j < k; ++j) {
      const T part = share(values[j - i - 1], i, j);
      own += part, totals[j] -= part;
    }
    totals[i] += own;
  }
}

// Whether `best` stays ahead when it loses, and each rival wins, every pair within `error` of zero.
template <typename T>
bool leads_surely(const T* values, Index k, const std::int32_t* rank, Index best, T error) {
  const auto wins = [&](Index own, auto&& counts) {
    Index count = 0, pair = own - 1;
    for (Index other = 0; other < own; pair += k - 2 - other++) count += counts(-values[pair]);
    for (Index other = own + 1; other < k; ++other) count += counts(values[++pair]);
    return count;
  };
  const Index sure = wins(best, [&](T lead) { return lead > error; });
  for (Index rival = 0; sure < k - 1 && rival < k; ++rival) {
    const Index possible =
        rival == best ? -1 : wins(rival, [&](T lead) { return !(lead < -error); });
    if (possible * k - rank[rival] >= sure * k - rank[best]) return false;
  }
  return true;
}

template <typename T>
GPUSVM_INLINE bool first_wins(T value, std::int32_t first_rank, std::int32_t second_rank) {
  return (value > 0) | ((value == 0) & (first_rank > second_rank));
}

// -1 if an `error` above zero in each value could change it. `scratch` holds k values.
template <typename T>
Index winner(const T* values, Index k, const std::int32_t* rank, T* scratch, double error = 0) {
  const auto won = [&](T value, Index i, Index j) {
    return first_wins(value, rank[i], rank[j]) ? T(1) : T(0);
  };
  balance(values, k, won, scratch);
  Index best = 0, most = -1;
  for (Index c = 0; c < k; ++c) {
    const Index key = (Index(scratch[c]) + c + 1) * k - rank[c];
    best = key > most ? c : best, most = std::max(most, key);
  }
  return error == 0 || leads_surely(values, k, rank, best, T(error + 1e-37)) ? best : -1;
}

template <typename T>
void class_scores(const T* values, Index k, T* scratch, T* scores) {
  balance(values, k, [](T value, Index, Index) { return value >= 0 ? T(1) : T(0); }, scores);
  balance(values, k, [](T value, Index, Index) { return value; }, scratch);
  for (Index c = 0; c < k; ++c) {
    scores[c] = (scores[c] + T(c)) + scratch[c] / (3 * (std::abs(scratch[c]) + 1));
  }
}

}  // namespace gpusvm
