// Dense and CSR rows, read in place, with the vector operations that linear solvers need.
// Entries may be float or double; every sum is taken in double.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/core/threads.h"

namespace gpusvm::linear {

inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC deletes calls to a function that does nothing but prefetch
}

// Asks for the first cache lines of an array; the hardware follows on from there.
template <typename T>
inline void prefetch_array(const T* first, Index count) {
  const char* bytes = reinterpret_cast<const char*>(first);
  const Index size = std::min<Index>(count * sizeof(T), 512);
  for (Index offset = 0; offset < size; offset += 64) prefetch_line(bytes + offset);
  prefetch_line(bytes + size);
}

GPUSVM_OUTLINE Index count_zeros(const double* values, Index count) {
  return std::count(values, values + count, 0.0);
}

template <typename Real>
struct DenseRows {
  static constexpr bool kDense = true;
  const Real* values;
  Index n_rows, n_columns;
  const Index* picked = nullptr;  // which rows of `values` these are, unless all

  const Real* row(Index i) const { return values + (picked ? picked[i] : i) * n_columns; }
  Index entries() const { return n_rows * n_columns; }
  void prefetch_offset(Index) const {}
  void prefetch(Index i) const { prefetch_array(row(i), n_columns); }

  // Calls body(column, value) for each entry of a row. The calls must be independent.
  template <typename Body>
  void each(Index i, Body&& body) const {
    const Real* x = row(i);
#pragma omp simd
    for (Index j = 0; j < n_columns; ++j) body(j, double(x[j]));
  }

  // The sum of term(column, value) over a row.
  template <typename Term>
  double sum(Index i, Term&& term) const {
    const Real* x = row(i);
    double total = 0;
    if (n_columns < 24) {
      for (Index j = 0; j < n_columns; ++j) total += term(j, double(x[j]));
      return total;
    }
#pragma omp simd reduction(+ : total)
    for (Index j = 0; j < n_columns; ++j) total += term(j, double(x[j]));
    return total;
  }
};

template <typename Real>
struct SparseRows {
  static constexpr bool kDense = false;
  const Real* values;
  const std::int32_t* columns;
  const Index* offsets;
  Index n_rows, n_columns;

  Index entries() const { return offsets[n_rows]; }
  void prefetch_offset(Index i) const { prefetch_line(offsets + i); }
  void prefetch(Index i) const {
    prefetch_array(values + offsets[i], offsets[i + 1] - offsets[i]);
    prefetch_array(columns + offsets[i], offsets[i + 1] - offsets[i]);
  }

  template <typename Body>
  void each(Index i, Body&& body) const {
    for (Index e = offsets[i], end = offsets[i + 1]; e < end; ++e) {
      body(Index(columns[e]), double(values[e]));
    }
  }

  template <typename Term>
  auto sum(Index i, Term&& term) const {
    const auto at = [&](Index e) { return term(Index(columns[e]), double(values[e])); };
    decltype(at(0)) even(0.0), odd(0.0);
    Index e = offsets[i];
    const Index end = offsets[i + 1];
    for (; e + 1 < end; e += 2) even += at(e), odd += at(e + 1);
    return e < end ? even + odd + at(e) : even + odd;
  }
};

// Rows with one more, constant, column when `bias` is not zero.
template <typename Rows>
struct Design : Rows {
  double bias;

  Index width() const { return this->n_columns + (bias != 0); }

  double dot(Index i, const double* w) const {
    const double total = this->sum(i, [w](Index j, double x) { return x * w[j]; });
    return bias != 0 ? total + bias * w[this->n_columns] : total;
  }

  double norm2(Index i) const {
    return this->sum(i, [](Index, double x) { return x * x; }) + bias * bias;
  }

  void add(Index i, double scale, double* w) const {
    this->each(i, [=](Index j, double x) { w[j] += scale * x; });
    if (bias != 0) w[this->n_columns] += scale * bias;
  }

  void add_squares(Index i, double scale, double* w) const {
    this->each(i, [=](Index j, double x) { w[j] += scale * x * x; });
    if (bias != 0) w[this->n_columns] += scale * bias * bias;
  }
};

// SplitMix64: unlike the standard library's distributions, the same on every platform.
class Shuffler {
 public:
  explicit Shuffler(std::uint64_t seed) : state_(seed) {}

  template <typename T>
  GPUSVM_OUTLINE void shuffle(std::vector<T>& items, Index count) {
    for (Index i = count - 1; i > 0; --i) std::swap(items[i], items[below(i + 1)]);
  }

 private:
  Index below(Index bound) {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return Index((static_cast<unsigned __int128>(z ^ (z >> 31)) * std::uint64_t(bound)) >> 64);
  }

  std::uint64_t state_;
};

}  // namespace gpusvm::linear
