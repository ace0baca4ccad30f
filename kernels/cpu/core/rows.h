// Data rows: as the caller holds them, and converted for the kernel loops.
#pragma once

#include <cmath>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu/core/simd.h"

namespace gpusvm {

// A borrowed row-major or CSR matrix of either precision.
struct BorrowedMatrix {
  const void* values;
  bool is_double;
  const std::int32_t* indices;
  const Index* starts;  // null if dense
  Index n_rows, n_features;

  // Calls body(pointer to the values) with their real type.
  template <typename Body>
  GPUSVM_INLINE void typed(Body&& body) const {
    is_double ? body(static_cast<const double*>(values)) : body(static_cast<const float*>(values));
  }

  // Calls body(feature, value) for a row's non-zero entries, in order.
  template <typename Body>
  GPUSVM_INLINE void nonzeros(Index row, Body&& body) const {
    typed([&](auto* from) {
      if (starts) {
        for (Index k = starts[row]; k < starts[row + 1]; ++k) {
          if (from[k] != 0) body(Index(indices[k]), double(from[k]));
        }
        return;
      }
      using Stored = std::decay_t<decltype(*from)>;
      from += row * n_features;
      Index f = 0;
      for (; f + kLanes<Stored> <= n_features; f += kLanes<Stored>) {
        for (auto set = (load(from + f) != Stored(0)).mask(); set; set &= set - 1) {
          const Index at = f + __builtin_ctzll(set);
          body(at, double(from[at]));
        }
      }
      for (; f < n_features; ++f) {
        if (from[f] != 0) body(f, double(from[f]));
      }
    });
  }

  // Asks for a dense row, or for as much of it as starts the processor's own prefetching.
  void prefetch(Index row) const {
    const Index bytes = starts ? 0 : n_features * (is_double ? 8 : 4);
    for (Index at = 0; at < std::min<Index>(bytes, 4096); at += 64) {
      __builtin_prefetch(static_cast<const char*>(values) + row * bytes + at, 0, 2);
    }
  }

  // A row less `centre`, subtracted before rounding to T.
  template <typename T>
  void centred(Index row, const double* __restrict centre, T* __restrict out) const {
    const Index d = n_features;
    if (starts) {
      for (Index f = 0; f < d; ++f) out[f] = T(-centre[f]);
      nonzeros(row, [&](Index f, double value) { out[f] = T(value - centre[f]); });
    } else {
      typed([&](auto* from) {
        for (Index f = 0; f < d; ++f) out[f] = T(from[row * d + f] - centre[f]);
      });
    }
  }
};

// A set of row numbers: those listed, or a plain range.
struct RowList {
  const std::int32_t* listed;
  Index first, count;

  Index operator[](Index i) const { return listed ? listed[first + i] : first + i; }
  RowList part(Index from, Index most) const {
    return {listed, first + from, std::min(most, count - from)};
  }
};

inline RowList list_of(const std::vector<std::int32_t>& rows) {
  return {rows.data(), 0, Index(rows.size())};
}

// Below this many multiply-adds, waking a second thread costs more than it saves.
constexpr double kParallelWork = 1.5e6;
constexpr Index kEpilogueCost = 12;  // of one kernel entry, in dense features

inline int threads_for(double entries, Index cost) {
  return entries * double(cost + kEpilogueCost) < kParallelWork ? 1 : max_threads();
}

// The formula for a kernel's values, with one problem's gamma.
struct Formula {
  int kind;
  double gamma, coef0;
  int degree;
};

// A row's "norm" is its distance from the origin as the kernel measures it: the sum of absolute
// values for laplacian and chi2, and of squares for the others.
inline bool absolute_norm(int kind) { return kind == kLaplacian || kind == kChi2; }

inline double norm_term(double value, int kind) {
  return absolute_norm(kind) ? std::abs(value) : value * value;
}

template <typename T>
double norm_of(const T* values, Index count, int kind) {
  double sum = 0;
  if (absolute_norm(kind)) {
#pragma omp simd reduction(+ : sum)
    for (Index f = 0; f < count; ++f) sum += std::abs(double(values[f]));
  } else {
#pragma omp simd reduction(+ : sum)
    for (Index f = 0; f < count; ++f) sum += double(values[f]) * double(values[f]);
  }
  return sum;
}

// Rows in the working precision, dense or CSR.
template <typename T>
struct ConvertedRows {
  int kind;
  bool sparse;
  bool narrow;  // few enough features for a panel to give each a line
  bool direct;  // distances are sums over differences, not corrections to the norms
  Index n_features;
  Index cost;            // of one kernel entry, in dense features
  const double* centre;  // already subtracted from dense values
  const T* values;
  const std::int32_t* indices;
  const Index* starts;
  Buffer<T> norms, storage;
  const BorrowedMatrix* matrix;
  // Only for rounded points (tiles/points.h), whose values and features are words of two int16.
  const float* steps = nullptr;
  const std::uint32_t* crosses = nullptr;

  // Whether entries come from dense dot products.
  bool is_product() const { return !sparse && !direct && kind != kPrecomputed; }
};

// How kernel values are computed, from the cheapest way to the most accurate. The first is for
// training alone, and its rows are not a `RowStore`'s.
enum Accuracy { kRounded = -1, kSingle, kDouble, kDirect };

// One matrix, converted on first use for each accuracy. Sparsity is judged from the values, so a
// dense array of mostly zeros takes the sparse loops and a full CSR matrix the dense ones.
class RowStore {
 public:
  RowStore(const BorrowedMatrix& matrix, int kind) : matrix(matrix), kind(kind) {
    const Index n = matrix.n_rows, d = matrix.n_features;
    if (kind == kPrecomputed) {
      matrix.typed([&](auto* from) {
        for (Index i = 0; i < n; ++i) {
          radius = std::max(radius, norms.emplace_back(std::abs(from[i * d + i])));
        }
      });
      return;
    }
    choose_layout();
    if (!sparse) origin_.assign(d, 0), centre_.assign(d, 0);
    if (!sparse && kind == kRbf) choose_centre();
    norms.resize(n);
    in_parts(n, [&](Index begin, Index end) {
      std::vector<double> row(sparse ? 0 : d);
      for (Index i = begin; i < end; ++i) norms[i] = norm_of_row(matrix, i, row.data());
    });
    for (const double norm : norms) radius = std::max(radius, norm);
  }

  // Calls body(rows) with the rows that give this accuracy.
  template <typename Body>
  void with_rows(Accuracy accuracy, Body&& body) {
    accuracy == kSingle ? body(single()) : body(doubles(accuracy));
  }

  GPUSVM_OUTLINE const ConvertedRows<double>& doubles(Accuracy accuracy) {
    const bool direct = accuracy == kDirect && (kind == kRbf || (sparse && absolute_norm(kind)));
    ConvertedRows<double>& rows = double_[direct];
    std::call_once(double_once_[direct],
                   [&] { convert(rows, direct, all()), doubled_ = doubled_ || !direct; });
    return rows;
  }

  const ConvertedRows<float>& single() {
    std::call_once(single_once_, [&] { convert(single_, false, all()); });
    return single_;
  }

  // Whether rows for kDouble would still take a dense copy of the whole matrix.
  bool lacks_dense_doubles() const {
    return !sparse && kind != kPrecomputed && !doubled_ &&
           (matrix.starts || centred_ || !matrix.is_double);
  }

  // In that case, the same for only some rows, which go by their place in the list.
  ConvertedRows<double> some_doubles(RowList ids) const {
    ConvertedRows<double> rows;
    convert(rows, false, ids);
    return rows;
  }

  // The norm of another matrix's row, measured as `radius` is. `scratch` holds a dense row.
  double norm_of_row(const BorrowedMatrix& other, Index row, double* scratch) const {
    const Index d = other.n_features;
    double norm = 0;
    if (!sparse && (centred_ || other.starts)) {
      other.centred(row, centre_.data(), scratch);
      norm = norm_of(scratch, d, kind);
    } else if (other.starts) {
      const Index first = other.starts[row], count = other.starts[row + 1] - first;
      other.typed([&](auto* from) { norm = norm_of(from + first, count, kind); });
    } else {
      other.typed([&](auto* from) { norm = norm_of(from + row * d, d, kind); });
    }
    return norm;
  }

  // Calls body(begin, end) over ranges of n rows, in parallel.
  template <typename Body>
  void in_parts(Index n, Body&& body) const {
    const Index step = 1 + (1 << 16) / (row_cost + 8);
    Job(Job::kUninterrupted).parallel_for(ceil_div(n, step), max_threads(), [&](Index task, int) {
      body(task * step, std::min(n, (task + 1) * step));
    });
  }

  const double* centre() const { return centre_.data(); }  // of dense rows

  const BorrowedMatrix matrix;
  const int kind;
  bool sparse = false;
  std::vector<double> norms;
  double radius = 0;      // the largest norm
  Index row_cost = 1;     // of one kernel entry, in dense features
  Index longest_row = 1;  // the most terms in one entry's sum

 private:
  static constexpr Index kSampleRows = 512;

  RowList all() const { return {nullptr, 0, matrix.n_rows}; }

  // The mean of a sample. Wide rows that lie about the origin anyway are spared the copy.
  void choose_centre() {
    const Index n = matrix.n_rows, d = matrix.n_features;
    const Index stride = 1 + n / (d < 64 ? kSampleRows : 64), count = ceil_div(n, stride);
    std::vector<double> row(d);
    double mean_norm = 0;
    for (Index i = 0; i < n; i += stride) {
      matrix.centred(i, origin_.data(), row.data());
      for (Index f = 0; f < d; ++f) centre_[f] += row[f] * (1.0 / count);
      mean_norm += norm_of(row.data(), d, kind) / count;
    }
    centred_ = d < 64 || !(norm_of(centre_.data(), d, kind) < 0.2 * mean_norm);
    if (!centred_) centre_ = origin_;
  }

  void choose_layout() {
    const Index n = matrix.n_rows, d = matrix.n_features;
    row_cost = longest_row = d;
    if (d < 24) return;
    const Index stride = matrix.starts ? 1 : 1 + n / kSampleRows;
    Index stored = 0;
    matrix.typed([&](auto* from) {
      for (Index i = 0; i < n; i += stride) {
        const Index first = matrix.starts ? matrix.starts[i] : i * d;
        const Index end = matrix.starts ? matrix.starts[i + 1] : first + d;
        stored += std::count_if(from + first, from + end, [](auto value) { return value != 0; });
      }
    });
    sparse = double(stored) <= 0.3 * double(ceil_div(n, stride)) * double(d);
    if (!sparse) return;
    indices_ = matrix.indices, starts_ = matrix.starts;
    if (!matrix.starts || stored < matrix.starts[n]) {
      own_starts_.assign(1, 0), own_indices_.reserve(stored * stride);
      for (Index i = 0; i < n; ++i) {
        matrix.nonzeros(i, [&](Index f, double) { own_indices_.push_back(std::int32_t(f)); });
        own_starts_.push_back(Index(own_indices_.size()));
      }
      indices_ = own_indices_.data(), starts_ = own_starts_.data();
    }
    row_cost = 1 + 2 * starts_[n] / std::max<Index>(n, 1), longest_row = 0;
    for (Index i = 0; i < n; ++i) longest_row = std::max(longest_row, starts_[i + 1] - starts_[i]);
  }

  template <typename T>
  void convert(ConvertedRows<T>& rows, bool direct, RowList ids) const {
    const Index n = ids.count, d = matrix.n_features;
    rows.kind = kind, rows.sparse = sparse, rows.n_features = d, rows.matrix = &matrix;
    rows.cost = row_cost, rows.narrow = !sparse || d <= 16 * row_cost;
    rows.direct = direct || (!sparse && absolute_norm(kind));
    rows.centre = rows.direct ? origin_.data() : centre_.data();
    rows.indices = indices_, rows.starts = starts_;
    if (kind == kPrecomputed) return;
    const bool same_layout =
        sparse ? starts_ == matrix.starts : !matrix.starts && (rows.direct || !centred_);
    const bool as_given = same_layout && matrix.is_double == (sizeof(T) == 8);
    T* converted = as_given ? nullptr : rows.storage.reserve(sparse ? starts_[n] : n * d);
    rows.values = as_given ? static_cast<const T*>(matrix.values) : converted;
    rows.norms.reserve(n);
    in_parts(n, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index first = sparse ? starts_[i] : i * d,
                    count = sparse ? starts_[i + 1] - first : d;
        if (same_layout && !as_given) {
          matrix.typed([&](auto* from) {
            std::copy_n(from + (sparse ? first : ids[i] * d), count, converted + first);
          });
        } else if (sparse && !as_given) {
          T* next = converted + first;
          matrix.nonzeros(i, [&](Index, double value) { *next++ = T(value); });
        } else if (!as_given) {
          matrix.centred(ids[i], rows.centre, converted + first);
        }
        rows.norms[i] = T(as_given ? norms[i] : norm_of(rows.values + first, count, kind));
      }
    });
  }

  bool centred_ = false;
  std::atomic<bool> doubled_{false};
  std::vector<double> centre_, origin_;
  // The non-zeros' layout: the matrix's own, unless that is dense or holds zeros.
  const std::int32_t* indices_ = nullptr;
  const Index* starts_ = nullptr;
  std::vector<std::int32_t> own_indices_;
  std::vector<Index> own_starts_;
  ConvertedRows<float> single_;
  ConvertedRows<double> double_[2];
  std::once_flag single_once_, double_once_[2];
};

}  // namespace gpusvm
