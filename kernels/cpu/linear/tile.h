// Products of a tile of dense rows with many vectors at once, at the speed of a matrix product.
#pragma once

#include <cstring>

#include "cpu/core/simd.h"
#include "cpu/linear/rows.h"

namespace gpusvm::linear {

// Calls body(first, size) for pieces of [first, count) whose size is known at compile time.
template <Index kSize, typename Body>
void in_pieces(Index first, Index count, Body&& body) {
  for (; first + kSize <= count; first += kSize)
    body(first, std::integral_constant<Index, kSize>{});
  if constexpr (kSize > 1) in_pieces<kSize / 2>(first, count, body);
}

template <typename Real>
GPUSVM_INLINE Vec<double> widened(const Real* from) {
  typedef Real Given __attribute__((vector_size(kLanes<double> * sizeof(Real))));
  typedef double Wide __attribute__((vector_size(kLanes<double> * sizeof(double))));
  Given given;
  std::memcpy(&given, from, sizeof given);
  return Vec<double>::register_type(__builtin_convertvector(given, Wide));
}

struct Strided {
  const double* values;
  Index line, step;  // from one line to the next, and along a line
};

// out[p, j] += sum over t of A[p, t] * B[t, j], for `lines` values of p and `columns` of j.
// B's lines are `b_line` apart, and can be read up to a whole number of vectors.
inline void add_product(Index lines, Index columns, Index depth, Strided A, const double* B,
                        Index b_line, double* out, Index out_line) {
  constexpr Index kStep = kLanes<double>, kMostLines = kStep < 8 ? 4 : 8;  // by the registers
  const auto strip = [&](Index j, auto vectors) {
    in_pieces<kMostLines>(0, lines, [&](Index p, auto size) {
      constexpr Index P = decltype(size)::value, V = decltype(vectors)::value;
      Vec<double> sums[P][V];
      for (Index q = 0; q < P; ++q) std::fill_n(sums[q], V, Vec<double>(0.0));
      const double *a = A.values + p * A.line, *b = B + j;
      for (Index t = 0; t < depth; ++t, a += A.step, b += b_line) {
        Vec<double> entries[V];
        for (Index v = 0; v < V; ++v) entries[v] = load(b + v * kStep);
#pragma GCC unroll 8
        for (Index q = 0; q < P; ++q) {
          const Vec<double> scale(a[q * A.line]);
          for (Index v = 0; v < V; ++v) sums[q][v] = xsimd::fma(scale, entries[v], sums[q][v]);
        }
      }
#pragma GCC unroll 8
      for (Index q = 0; q < P; ++q) {
#pragma GCC unroll 3
        for (Index v = 0; v < V; ++v) {
          const Index first = j + v * kStep;
          double *to = out + (p + q) * out_line + first, last[kStep];
          if (first + kStep <= columns) {
            (load(to) + sums[q][v]).store_unaligned(to);
          } else {
            sums[q][v].store_unaligned(last);
            for (Index c = 0; c < columns - first; ++c) to[c] += last[c];
          }
        }
      }
    });
  };
  Index j = 0;
  for (; j + 2 * kStep < columns; j += 3 * kStep) strip(j, std::integral_constant<Index, 3>{});
  if (j + kStep < columns) return strip(j, std::integral_constant<Index, 2>{});
  if (j < columns) strip(j, std::integral_constant<Index, 1>{});
}

// A float64 copy of a few dense rows with their bias, padded with zeros to whole vectors.
class RowTile {
 public:
  static constexpr Index kStep = kLanes<double>;

  // Whether the copy is repaid by so many vectors, and stays in cache.
  template <typename X>
  static bool suits(const X& x, Index vectors) {
    return X::kDense && vectors >= (x.width() < 64 ? 4 : 6) && x.width() <= 2048;
  }

  RowTile(Index most_rows, Index width)
      : width_(width),
        stride_(round_up(width, kStep) | kStep),  // an odd multiple shares out the cache's sets
        values_(round_up(most_rows, kStep) * stride_) {}

  // Holds the rows row_of(0) to row_of(count - 1) from now on.
  template <typename Real, typename RowOf>
  void fill(const Design<DenseRows<Real>>& x, Index count, RowOf&& row_of) {
    count_ = count;
    for (Index i = 0; i < count; ++i) {
      const Real* row = x.row(row_of(i));
      double* to = line(i);
      Index j = 0;
      for (; j + kStep <= x.n_columns; j += kStep) widened(row + j).store_aligned(to + j);
      if (j < width_) Vec<double>(0.0).store_aligned(to + j);
      for (; j < x.n_columns; ++j) to[j] = row[j];
      if (x.bias != 0) to[j] = x.bias;
    }
    std::fill(line(count), line(round_up(count, kStep)), 0.0);
  }

  // Replaces each vector of entries by change(row, entries), taken from a tile of the same shape.
  template <typename Change>
  void map(const RowTile& from, Change&& change) {
    count_ = from.count_;
    for (Index i = 0; i < count_; ++i) {
      for (Index j = 0; j < width_; j += kStep) {
        change(i, load(from.line(i) + j)).store_aligned(line(i) + j);
      }
    }
  }

  // out += W X', where out's lines are `stride` apart.
  void forward(Index vectors, const double* W, double* out, Index stride) const {
    constexpr Index kRows = 3 * kStep;
    const Buffer<double> columns(round_up(width_, kStep) * kRows);
    for (Index first = 0; first < count_; first += kRows) {
      const Index rows = std::min(kRows, count_ - first);
      for (Index i = 0; i < rows; i += kStep) {
        for (Index j = 0; j < width_; j += kStep) {
          Vec<double> square[kStep];
          for (Index r = 0; r < kStep; ++r) square[r] = load(line(first + i + r) + j);
          transpose(square);
          for (Index c = 0; c < kStep; ++c) square[c].store_aligned(&columns[(j + c) * kRows + i]);
        }
      }
      add_product(vectors, rows, width_, {W, width_, 1}, columns.data(), kRows, out + first,
                  stride);
    }
  }

  // out += U X.
  void backward(Index vectors, Strided U, double* out) const {
    add_product(vectors, width_, count_, U, line(0), stride_, out, width_);
  }

  // Adds at least the lower triangle of other' X to `out`.
  void add_lower(const RowTile& other, double* out) const {
    constexpr Index kBand = 3 * kStep;
    for (Index j = 0; j < width_; j += kBand) {
      add_product(width_ - j, std::min(kBand, width_ - j), count_, {other.line(0) + j, 1, stride_},
                  line(0) + j, stride_, out + j * width_ + j, width_);
    }
  }

 private:
  double* line(Index i) const { return values_.data() + i * stride_; }

  Index width_, stride_, count_ = 0;
  Buffer<double> values_;
};

}  // namespace gpusvm::linear
