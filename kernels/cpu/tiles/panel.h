// A panel: a few vectors' worth of rows, transposed so that each row has a SIMD lane.
#pragma once

#include <cstring>

#include "cpu/core/rows.h"

namespace gpusvm {

constexpr int kVectors = 3;
template <typename T>
constexpr int kWidth = kVectors * kLanes<T>;

// Lanes beyond `ids.count` hold zeros. Unless the rows are narrow, only the features in use are
// stored: `slots` gives a feature's line in `values`, and line 0, all zeros, stands for the rest.
template <typename T>
struct Panel {
  const T* values;  // [line][kWidth]
  const T* norms;
  const std::int32_t* slots;
  Index n_lines;
  RowList ids;
};

// Calls add(feature, value) along a row of `matrix`, and returns its norm.
template <typename T, typename Add>
GPUSVM_INLINE T sparse_row(const ConvertedRows<T>& rows, const BorrowedMatrix& matrix, Index row,
                           Add&& add) {
  if (&matrix == rows.matrix) {
    for (Index k = rows.starts[row]; k < rows.starts[row + 1]; ++k)
      add(rows.indices[k], rows.values[k]);
    return rows.norms[row];
  }
  double norm = 0;
  matrix.nonzeros(row, [&](Index f, double exact) {
    const T value = T(exact);
    add(f, value), norm += norm_term(value, rows.kind);
  });
  return T(norm);
}

// Gives each of a vector's worth of rows its lane in `count` lines. Only bits are copied.
template <typename T>
void put_lanes(const T* const* from, Index count, T* out) {
  constexpr int W = kWidth<T>, L = kLanes<T>;
  Index f = 0;
  for (; f + L <= count; f += L) {
    Vec<T> square[L];
    for (int lane = 0; lane < L; ++lane) square[lane] = load(from[lane] + f);
    transpose(square);
    for (int k = 0; k < L; ++k) square[k].store_unaligned(out + (f + k) * W);
  }
  for (; f < count; ++f) {
    for (int lane = 0; lane < L; ++lane) std::memcpy(out + f * W + lane, from[lane] + f, sizeof(T));
  }
}

// Packs rows of `matrix` in the form that `rows` has, into `n_features + 1` lines: norms last.
template <typename T>
void pack_dense(const ConvertedRows<T>& rows, const BorrowedMatrix& matrix, RowList ids, T* out,
                T* scratch) {
  constexpr int W = kWidth<T>, L = kLanes<T>;
  const Index d = rows.n_features;
  const bool own = &matrix == rows.matrix;
  if (rows.sparse) {
    std::fill_n(out, (d + 1) * W, T(0));
    for (int lane = 0; lane < ids.count; ++lane) {
      out[d * W + lane] =
          sparse_row(rows, matrix, ids[lane], [&](Index f, T value) { out[f * W + lane] = value; });
    }
    return;
  }
  for (int first = 0; first < W; first += L) {
    const T* from[L];
    for (int lane = 0; lane < L; ++lane) {
      T* spare = scratch + lane * d;
      T& norm = out[d * W + first + lane];
      from[lane] = spare;
      if (first + lane >= ids.count) {
        std::fill_n(spare, d, T(0)), norm = 0;
      } else if (const Index row = ids[first + lane]; own) {
        from[lane] = rows.values + row * d, norm = rows.norms[row];
      } else {
        matrix.centred(row, rows.centre, spare), norm = T(norm_of(spare, d, rows.kind));
      }
    }
    put_lanes(from, d, out + first);
  }
}

// One thread's room for packing a panel that is used at once.
template <typename T>
class PanelPacker {
 public:
  Panel<T> pack(const ConvertedRows<T>& rows, const BorrowedMatrix& matrix, RowList ids) {
    constexpr int W = kWidth<T>;
    const Index d = rows.n_features;
    if (rows.narrow) {
      pack_dense(rows, matrix, ids, values_.reserve((d + 1) * W), scratch(d));
      return {values_.data(), values_.data() + d * W, nullptr, d, ids};
    }
    if (!slots_.data()) slots_ = Buffer<std::int32_t>::zeros(d);
    for (const Entry& entry : entries_) values_[entry.at] = 0, slots_[entry.feature] = 0;
    entries_.clear();
    std::int32_t n_lines = 1;
    for (int lane = 0; lane < W; ++lane) {
      const auto add = [&](Index f, T value) {
        if (!slots_[f]) slots_[f] = n_lines++;
        entries_.push_back({Index(slots_[f]) * W + lane, std::int32_t(f), value});
      };
      norms_[lane] = lane < ids.count ? sparse_row(rows, matrix, ids[lane], add) : T(0);
    }
    if (n_lines > zeroed_lines_) {
      zeroed_lines_ = n_lines + n_lines / 2;
      std::fill_n(values_.reserve(zeroed_lines_ * W), zeroed_lines_ * W, T(0));
    }
    for (const Entry& entry : entries_) values_[entry.at] = entry.value;
    return {values_.data(), norms_, slots_.data(), n_lines, ids};
  }

  T* scratch(Index n_features) { return scratch_.reserve(kLanes<T> * n_features); }

 private:
  struct Entry {
    Index at;
    std::int32_t feature;
    T value;
  };
  Buffer<T> values_, scratch_;
  Buffer<std::int32_t> slots_;
  std::vector<Entry> entries_;
  Index zeroed_lines_ = 0;
  T norms_[kWidth<T>];
};

// Panels over a list of stored rows that is used many times. They are packed once, unless they
// are sparse and would fill in too much memory; then, each time they are asked for.
template <typename T>
class PanelSet {
 public:
  void assign(const ConvertedRows<T>& rows, RowList ids, Job& job, int threads) {
    rows_ = &rows, ids_ = ids;
    if (!kept()) return;
    const Index d = rows.n_features;
    values_.reserve(size() * (d + 1) * kWidth<T>);
    if (ids.count * d < 100'000) threads = 1;
    scratch_.reserve(threads * kLanes<T> * d);
    job.parallel_for(ceil_div(size(), 16), threads, [&](Index task, int thread) {
      for (Index p = task * 16; p < std::min(size(), task * 16 + 16); ++p) {
        pack_dense(rows, *rows.matrix, part(p), at(p), &scratch_[thread * kLanes<T> * d]);
      }
    });
  }

  static bool keeps(const ConvertedRows<T>& rows, Index count) {
    return !rows.sparse || (rows.narrow && count * rows.n_features <= 1 << 23);
  }

  Index size() const { return ceil_div(ids_.count, kWidth<T>); }

  Panel<T> get(Index p, PanelPacker<T>& packer) const {
    return kept() ? packed(p) : packer.pack(*rows_, *rows_->matrix, part(p));
  }

  // Only if the set `keeps` its rows.
  Panel<T> packed(Index p) const {
    const Index d = rows_->n_features;
    return {at(p), at(p) + d * kWidth<T>, nullptr, d, part(p)};
  }

 private:
  bool kept() const { return keeps(*rows_, ids_.count); }
  RowList part(Index p) const { return ids_.part(p * kWidth<T>, kWidth<T>); }
  T* at(Index p) const { return values_.data() + p * (rows_->n_features + 1) * kWidth<T>; }

  const ConvertedRows<T>* rows_ = nullptr;
  RowList ids_{};
  Buffer<T> values_, scratch_;
};

}  // namespace gpusvm
