// Data rows: as the caller holds them, and converted for the kernel loops.
#pragma once

#include <cmath>
#include <mutex>
#include <utility>
#include <vector>

#include "simd.h"

namespace gpusvm {

// A borrowed row-major or CSR matrix of either precision.
struct Matrix {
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

// The formula for a kernel's values, with one problem's gamma.
struct Formula {
  int kind;
  double gamma, coef0;
  int degree;
};

// A row's "norm" is its distance from the origin as the kernel measures it: the sum of absolute
// values for laplacian and chi2, and of squares for the others.
inline bool absolute_norm(int kind) { return kind == kLaplacian || kind == kChi2; }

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
struct Rows {
  int kind;
  bool sparse;
  bool narrow;  // few enough features for a panel to give each a line
  bool direct;  // distances are sums over differences, not corrections to the norms
  Index n_features;
  const double* centre;  // already subtracted from dense values
  const T* values;
  const std::int32_t* indices;
  const Index* starts;
  Buffer<T> norms, storage;
  const Matrix* matrix;
};

// How kernel values are computed, from the cheapest way to the most accurate.
enum Accuracy { kSingle, kDouble, kDirect };

// One matrix, converted on first use for each accuracy. Sparsity is judged from the values, so a
// dense array of mostly zeros takes the sparse loops and a full CSR matrix the dense ones.
class RowStore {
 public:
  RowStore(const Matrix& matrix, int kind) : matrix(matrix), kind(kind) {
    const Index n = matrix.n_rows, d = matrix.n_features;
    if (kind == kPrecomputed) {
      matrix.typed([&](auto* from) {
        for (Index i = 0; i < n; ++i) radius = std::max<double>(radius, std::abs(from[i * d + i]));
      });
      return;
    }
    choose_layout();
    if (sparse) {
      for (Index i = 0; i < n; ++i) {
        double norm = 0;
        matrix.nonzeros(i, [&](Index f, double value) {
          indices_.push_back(std::int32_t(f));
          norm += norm_of(&value, 1, kind);
        });
        starts_.push_back(Index(indices_.size()));
        radius = std::max(radius, norm);
      }
      row_cost = 1 + 2 * starts_.back() / std::max<Index>(n, 1);
      return;
    }
    row_cost = d;
    origin_.assign(d, 0), centre_.assign(d, 0);
    std::vector<double> row(d);
    if (kind == kRbf) {
      const Index stride = 1 + n / kSampleRows, count = ceil_div(n, stride);
      for (Index i = 0; i < n; i += stride) {
        matrix.centred(i, origin_.data(), row.data());
        for (Index f = 0; f < d; ++f) centre_[f] += row[f] / count;
      }
    }
    for (Index i = 0; i < n; ++i) {
      matrix.centred(i, centre_.data(), row.data());
      radius = std::max(radius, norm_of(row.data(), d, kind));
    }
  }

  // Calls body(rows) with the rows that give this accuracy.
  template <typename Body>
  void with_rows(Accuracy accuracy, Body&& body) {
    if (accuracy == kSingle) return body(single());
    const bool direct = accuracy == kDirect && (kind == kRbf || (sparse && absolute_norm(kind)));
    Rows<double>& rows = double_[direct];
    std::call_once(double_once_[direct], [&] { convert(rows, direct); });
    body(std::as_const(rows));
  }

  // The norm of another matrix's row, measured as `radius` is. `scratch` holds a dense row.
  double norm_of_row(const Matrix& other, Index row, double* scratch) const {
    if (!sparse) {
      other.centred(row, centre_.data(), scratch);
      return norm_of(scratch, other.n_features, kind);
    }
    double norm = 0;
    other.nonzeros(row, [&](Index, double value) { norm += norm_of(&value, 1, kind); });
    return norm;
  }

  const Matrix matrix;
  const int kind;
  bool sparse = false;
  double radius = 0;   // the largest norm
  Index row_cost = 1;  // of one kernel entry, in dense features

 private:
  static constexpr Index kSampleRows = 512;

  void choose_layout() {
    const Index n = matrix.n_rows, d = matrix.n_features;
    if (d < 24) return;
    const Index stride = matrix.starts ? 1 : 1 + n / kSampleRows;
    Index stored = 0;
    for (Index i = 0; i < n; i += stride) matrix.nonzeros(i, [&](Index, double) { ++stored; });
    sparse = double(stored) <= 0.3 * double(ceil_div(n, stride)) * double(d);
  }

  const Rows<float>& single() {
    std::call_once(single_once_, [&] { convert(single_, false); });
    return single_;
  }

  template <typename T>
  void convert(Rows<T>& rows, bool direct) const {
    const Index n = matrix.n_rows, d = matrix.n_features;
    rows.kind = kind, rows.sparse = sparse, rows.n_features = d, rows.matrix = &matrix;
    rows.narrow = !sparse || d <= 16 * row_cost;
    rows.direct = direct || (!sparse && absolute_norm(kind));
    rows.centre = rows.direct ? origin_.data() : centre_.data();
    rows.indices = indices_.data(), rows.starts = starts_.data();
    if (kind == kPrecomputed) return;
    const bool as_given = !sparse && !matrix.starts && matrix.is_double == (sizeof(T) == 8) &&
                          (rows.direct || kind != kRbf);
    T* converted = as_given ? nullptr : rows.storage.reserve(sparse ? starts_.back() : n * d);
    rows.values = as_given ? static_cast<const T*>(matrix.values) : converted;
    rows.norms.reserve(n);
    for (Index i = 0; i < n; ++i) {
      const Index first = sparse ? starts_[i] : i * d, count = sparse ? starts_[i + 1] - first : d;
      if (sparse) {
        matrix.nonzeros(i, [&](Index, double value) { *converted++ = T(value); });
      } else if (!as_given) {
        matrix.centred(i, rows.centre, converted + first);
      }
      rows.norms[i] = T(norm_of(rows.values + first, count, kind));
    }
  }

  std::vector<double> centre_, origin_;
  std::vector<std::int32_t> indices_;
  std::vector<Index> starts_{0};
  Rows<float> single_;
  Rows<double> double_[2];
  std::once_flag single_once_, double_once_[2];
};

}  // namespace gpusvm
