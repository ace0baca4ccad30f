// Products of stored matrices with a few vectors, for predictions and for LS-SVM, and
// checks of their entries.
//
// Memory bounds them, so each entry is read once. They run on the kernels' threads: a loop that
// alternated with BLAS's would lose most of its time to the other pool's idle spinning.
//
// Vectors are the rows of a (count, n) array. Results are added to `sums`, of shape
// (parts, count, n): each part takes a fixed share of the matrix, so that the total over the parts
// does not depend on the threads.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "cpu/core/simd.h"

namespace nb = nanobind;

namespace gpusvm {
namespace {

template <typename T>
using Input = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Flat = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Strided = nb::ndarray<const T, nb::ndim<2>, nb::device::cpu>;
template <typename T>
using Sums = nb::ndarray<T, nb::ndim<3>, nb::c_contig, nb::device::cpu>;

// This many rows and bytes of each stay in the first-level cache while every vector passes.
constexpr int kRows = 8;
constexpr Index kStripBytes = 2048;
// Narrow rows are fetched this far ahead, which is more than `kRows` of them.
constexpr Index kPrefetchBytes = 4096;

// Which products an entry a(i, j) enters: sums[i] += a v[j], sums[j] += a v[i], or both.
enum Sides { kPlain = 1, kTransposed = 2, kBoth = 3 };
// How many sums the registers hold at once.
constexpr int kAccumulators = kLanes<float> == 16 ? 16 : 8;

template <typename T>
struct Operands {
  const T* vectors;
  Index vector_length;
  T* sums;
  Index sum_length;
  Index count;
};

// Rows of a matrix whose first entry is a(row, column).
template <typename T>
struct Block {
  const T* entries;
  Index stride, row, column, height, width;
};

// A vector of T from entries that may be narrower.
template <typename T, typename Entry>
GPUSVM_INLINE Vec<T> load_as(const Entry* from) {
#ifdef __AVX512F__
  if constexpr (sizeof(Entry) < sizeof(T)) return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__AVX__)
  if constexpr (sizeof(Entry) < sizeof(T)) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
  return Vec<T>::load_unaligned(from);
}

// The plain product of `Rows` rows from row `top` with `Count` vectors from vector `first`.
template <int Rows, int Count, typename Entry, typename T>
GPUSVM_INLINE void add_dots(const Block<Entry>& a, Index top, const Operands<T>& with,
                            Index first) {
  constexpr int L = kLanes<T>;
  const Entry* entries = a.entries + top * a.stride;
  const T* vectors = with.vectors + first * with.vector_length + a.column;
  const Index ahead = std::max(kRows * a.stride, kPrefetchBytes / Index(sizeof(Entry)));
  Vec<T> dots[Rows][Count];
  std::fill_n(&dots[0][0], Rows * Count, Vec<T>(0));
  const auto add_lanes = [&](Index j, auto masked) {
    Vec<T> along[Count];
    for (int v = 0; v < Count; ++v) along[v] = masked(load(vectors + v * with.vector_length + j));
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> values = load_as<T>(entries + i * a.stride + j);
      __builtin_prefetch(entries + i * a.stride + j + ahead);
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) dots[i][v] = xsimd::fma(values, along[v], dots[i][v]);
    }
  };
  for (Index j = 0; j + L <= a.width; j += L) add_lanes(j, [](Vec<T> all) { return all; });
  if (a.width % L) {
    // The last lanes overlap those before them, and count only the entries that are new.
    const auto fresh =
        Vec<T>::batch_bool_type::from_mask(((1 << L) - 1) & -(1 << (L - a.width % L)));
    add_lanes(a.width - L, [&](Vec<T> all) { return xsimd::select(fresh, all, Vec<T>(0)); });
  }
#pragma GCC unroll 4
  for (int v = 0; v < Count; ++v) {
    T* sums = with.sums + (first + v) * with.sum_length + a.row + top;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) sums[i] += xsimd::reduce_add(dots[i][v]);
  }
}

// The plain product of a.height rows, which are `kRows` or one, with vectors `Count` at a time.
template <int Count = 4, typename Entry, typename T>
void add_plain(const Block<Entry>& a, const Operands<T>& with, Index first = 0) {
  constexpr int Rows = std::min(kRows, kAccumulators / Count);
  for (; first + Count <= with.count; first += Count) {
    if (a.height == 1) add_dots<1, Count>(a, 0, with, first);
    for (Index top = 0; top + Rows <= a.height; top += Rows) {
      add_dots<Rows, Count>(a, top, with, first);
    }
  }
  if constexpr (Count > 1) add_plain<Count / 2>(a, with, first);
}

template <Sides S, int Rows, typename Entry, typename T>
GPUSVM_INLINE void add_rows(const Block<Entry>& a, const T* vector, T* sums) {
  Vec<T> dots[Rows];
  T factors[Rows];
  for (int i = 0; i < Rows; ++i) {
    dots[i] = Vec<T>(0);
    factors[i] = S & kTransposed ? vector[a.row + i] : T(0);
  }
  Index j = 0;
  for (; j + kLanes<T> <= a.width; j += kLanes<T>) {
    const Vec<T> along = S & kPlain ? load(vector + a.column + j) : Vec<T>(0);
    Vec<T> across(0);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> values = load_as<T>(a.entries + i * a.stride + j);
      if (S & kPlain) dots[i] = xsimd::fma(values, along, dots[i]);
      if (S & kTransposed) across = xsimd::fma(values, Vec<T>(factors[i]), across);
    }
    if (S & kTransposed) (across + load(sums + a.column + j)).store_unaligned(sums + a.column + j);
  }
  for (int i = 0; i < Rows; ++i) {
    T dot = xsimd::reduce_add(dots[i]);
    for (Index rest = j; rest < a.width; ++rest) {
      const T value = a.entries[i * a.stride + rest];
      if (S & kPlain) dot += value * vector[a.column + rest];
      if (S & kTransposed) sums[a.column + rest] += value * factors[i];
    }
    if (S & kPlain) sums[a.row + i] += dot;
  }
}

template <Sides S, typename Entry, typename T>
void add_block(const Block<Entry>& a, const Operands<T>& with) {
  const Index strip = with.count > 1 ? kStripBytes / Index(sizeof(Entry)) : a.width;
  for (Index i = 0; i < a.height;) {
    const bool full = i + kRows <= a.height;
    for (Index j = 0; j < a.width; j += strip) {
      const Index width = std::min(strip, a.width - j);
      const Block<Entry> rows{
          a.entries + i * a.stride + j, a.stride, a.row + i, a.column + j, full ? kRows : 1, width};
      if (S == kPlain && width >= kLanes<T>) {
        add_plain(rows, with);
        continue;
      }
      for (Index v = 0; v < with.count; ++v) {
        const T* vector = with.vectors + v * with.vector_length;
        T* sums = with.sums + v * with.sum_length;
        full ? add_rows<S, kRows>(rows, vector, sums) : add_rows<S, 1>(rows, vector, sums);
      }
    }
    i += full ? kRows : 1;
  }
}

// One of `parts` even shares of the longer side.
template <typename T>
Block<T> share(Block<T> a, Index part, Index parts) {
  const bool tall = a.height >= a.width;
  Index& length = tall ? a.height : a.width;
  const Index step = round_up(ceil_div(length, parts), tall ? kRows : kLanes<T>);
  const Index first = std::min(part * step, length);
  length = std::min(step, length - first);
  a.entries += tall ? first * a.stride : first;
  (tall ? a.row : a.column) += first;
  return a;
}

// Calls body(part, parts, operands). With one layer of sums, all parts must write to their own
// entries of it.
template <typename T, typename Body>
void for_each_part(Index parts, Input<T> vectors, Sums<T> sums, Body body) {
  const Index count = vectors.shape(0), length = sums.shape(2), layers = sums.shape(0);
  run_released([&](Job& job) {
    job.parallel_for(parts, max_threads(), [&](Index part, int) {
      T* own = sums.data() + part % layers * count * length;
      body(part, Operands<T>{vectors.data(), Index(vectors.shape(1)), own, length, count});
    });
  });
}

// The rows of `matrix` are contiguous. Its entries may be narrower than the vectors'.
template <typename Entry, typename T>
void product(Strided<Entry> matrix, bool transposed, Index parts, Input<T> vectors, Sums<T> sums) {
  const Block<Entry> whole{matrix.data(),          matrix.stride(0),      0, 0,
                           Index(matrix.shape(0)), Index(matrix.shape(1))};
  for_each_part(parts, vectors, sums, [&](Index part, const Operands<T>& with) {
    const Block<Entry> own = share(whole, part, parts);
    transposed ? add_block<kTransposed>(own, with) : add_block<kPlain>(own, with);
  });
}

// Each panel holds the next columns from the diagonal down, its top square whole.
template <typename T>
void symmetric_product(const std::vector<Input<T>>& panels, Input<T> vectors, Sums<T> sums) {
  const Index parts = sums.shape(0), n = vectors.shape(1);
  for_each_part(parts, vectors, sums, [&](Index part, const Operands<T>& with) {
    for (const Input<T>& panel : panels) {
      const Index height = panel.shape(0), width = panel.shape(1), first = n - height;
      const Block<T> top{panel.data(), width, first, first, width, width};
      const Block<T> below{
          top.entries + width * width, width, first + width, first, height - width, width};
      add_block<kPlain>(share(top, part, parts), with);
      add_block<kBoth>(share(below, part, parts), with);
    }
  });
}

template <typename T>
bool all_finite(Flat<T> values) {
  constexpr Index kPiece = 1 << 16;
  const Index size = values.size();
  std::atomic<bool> finite{true};
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(size, kPiece), max_threads(), [&](Index piece, int) {
      const T *at = values.data() + piece * kPiece,
              *end = at + std::min(kPiece, size - piece * kPiece);
      Vec<T> zeros[4] = {T(0), T(0), T(0), T(0)};  // unless a term is not finite
      for (; end - at >= 4 * kLanes<T>; at += 4 * kLanes<T>) {
        for (int v = 0; v < 4; ++v) zeros[v] += load(at + v * kLanes<T>) * T(0);
      }
      T zero = xsimd::reduce_add(zeros[0] + zeros[1] + zeros[2] + zeros[3]);
      for (; at < end; ++at) zero += *at * T(0);
      if (zero != 0) finite = false;
    });
  });
  return finite;
}

// Whether each CSR row's indices rise strictly from zero and stay below `limit`.
bool is_canonical(Flat<std::int32_t> indices, Flat<std::int32_t> starts, Index limit) {
  const Index n_rows = starts.size() - 1, pieces = 1 + indices.size() / (1 << 17);
  std::atomic<bool> sound{true};
  run_released([&](Job& job) {
    job.parallel_for(pieces, max_threads(), [&](Index piece, int) {
      const Index top = n_rows * piece / pieces, bottom = n_rows * (piece + 1) / pieces;
      const std::int32_t *index = indices.data(), *start = starts.data();
      const Index first = start[top], end = start[bottom];
      if (first == end) return;
      // Indices may fail to rise only where a row begins.
      std::uint32_t falls = 0, largest = index[first];
      for (Index e = first + 1; e < end; ++e) {
        falls += index[e] <= index[e - 1], largest = std::max(largest, std::uint32_t(index[e]));
      }
      for (Index row = top + 1; row < bottom; ++row) {
        const Index e = std::clamp<Index>(start[row], first + 1, end - 1);
        if (end - first > 1)
          falls -= (e == start[row]) & (e < start[row + 1]) & (index[e] <= index[e - 1]);
      }
      if (falls || largest >= std::min<Index>(limit, Index(1) << 31)) sound = false;
    });
  });
  return sound;
}

template <typename Entry, typename T>
void bind_product(nb::module_& module) {
  using namespace nb::literals;
  module.def("product", &product<Entry, T>, "matrix"_a.noconvert(), "transposed"_a, "parts"_a,
             "vectors"_a.noconvert(), "sums"_a.noconvert());
}

template <typename T>
void bind(nb::module_& module) {
  using namespace nb::literals;
  bind_product<T, T>(module);
  module.def("all_finite", &all_finite<T>, "values"_a.noconvert());
  module.def("symmetric_product", &symmetric_product<T>, "panels"_a.noconvert(),
             "vectors"_a.noconvert(), "sums"_a.noconvert());
}

}  // namespace
}  // namespace gpusvm

void bind_matvec(nb::module_ module) {
  module.def("is_canonical", &gpusvm::is_canonical);
  gpusvm::bind<float>(module);
  gpusvm::bind<double>(module);
  gpusvm::bind_product<float, double>(module);
}
