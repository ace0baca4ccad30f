// A tile of kernel values between a panel and a few stored rows, and its weighted sums.
//
// The stages meet in a buffer that stays in the first-level cache. Loads and stores run beside the
// arithmetic, so this costs little more than one fused loop, and each stage is compiled once.
// An entry's bits do not depend on its place in the tile.
#pragma once

#include "cpu/tiles/integers.h"
#include "cpu/tiles/panel.h"

namespace gpusvm {

constexpr int kTileRows = 64;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisterRows = 8;  // of 32 vector registers, 24 hold sums
#else
constexpr int kRegisterRows = 4;
#endif

template <typename T>
struct alignas(64) Tile {
  T values[kTileRows][kWidth<T>];
};

// Beside the kernels' kinds: the dot products of rounded points. Their words and sums are integers
// held in the bits of floats, so that the same panels and tiles serve.
constexpr int kWords = -1, kMixedWords = kVnni ? -2 : kWords;

GPUSVM_INLINE Words as_words(Vec<float> bits) { return xsimd::bitwise_cast<std::uint32_t>(bits); }

// One feature's share of a product or, for a distance kernel `kind`, of a distance.
template <int kind, typename V>
GPUSVM_INLINE V add_term(V sum, V lanes, V value) {
  if constexpr (kind == kLinear) {
    return xsimd::fma(lanes, value, sum);
  } else {
    return sum + distance_term<kind, VectorMath, V, typename V::value_type>(lanes, value);
  }
}

// Long sums are taken in runs of this many terms: like terms would all round the same way.
template <typename T>
constexpr Index kRun = 16 * sizeof(T);

template <typename T>
GPUSVM_INLINE void store_run(Vec<T> sum, bool first, T* out) {
  (first ? sum : sum + load(out)).store_unaligned(out);
}

// One run of out[r] = sum over k of term(lines[k], rows[r][k]), for R rows at once, in registers.
// Only the first N vectors of a line count; the others give zeros.
template <int kind, int R, int N, typename T, std::enable_if_t<(kind > kWords), int> = 0>
GPUSVM_INLINE void dense_block(const T* lines, Index begin, Index end, const T* const* rows,
                               T* out) {
  Vec<T> sums[R][kVectors];
  const T* from[R];
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
    from[r] = rows[r];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec<T>(0);
  }
  lines += begin * kWidth<T>;
  for (Index k = begin; k < end; ++k, lines += kWidth<T>) {
    Vec<T> lanes[N];
#pragma GCC unroll 3
    for (int v = 0; v < N; ++v) lanes[v] = load(lines + v * kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Vec<T> value(from[r][k]);
#pragma GCC unroll 3
      for (int v = 0; v < N; ++v) sums[r][v] = add_term<kind>(sums[r][v], lanes[v], value);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v)
      store_run(sums[r][v], begin == 0, out + (r * kVectors + v) * kLanes<T>);
  }
}

#ifdef __SSE2__
// The same for words, of which a run has an even number.
template <int kind, int R, int N, std::enable_if_t<kind <= kWords, int> = 0>
GPUSVM_INLINE void dense_block(const float* lines, Index begin, Index end, const float* const* rows,
                               float* out) {
  constexpr int W = kWidth<float>, L = kLanes<float>;
  Words sums[R][kVectors];
  const float* from[R];
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
    from[r] = rows[r];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = begin ? as_words(load(out + r * W + v * L)) : Words(0);
  }
  lines += begin * W;
  Index k = begin;
  do {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Words y0 = as_words(from[r][k]), y1 = as_words(from[r][k + 1]);
#pragma GCC unroll 3
      for (int v = 0; v < N; ++v) {
        const Words x0 = as_words(load(lines + v * L)), x1 = as_words(load(lines + W + v * L));
        sums[r][v] = add_quads(takes_identity(kind == kMixedWords, v), sums[r][v], x0, x1, y0, y1);
      }
    }
    lines += 2 * W;
  } while ((k += 2) < end);
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v)
      xsimd::bitwise_cast<float>(sums[r][v]).store_unaligned(out + r * W + v * L);
  }
}
#endif

// Adds the features from `begin`, a multiple of kRun, up to `depth`.
template <int kind, typename T, int N = kVectors>
void dense_sums(const T* lines, Index begin, Index depth, const T* const* rows, int count, T* out) {
  constexpr int W = kWidth<T>;
  constexpr int R = kind <= kLinear ? kRegisterRows : kRegisterRows / 2;
  for (Index k = begin; k == 0 || k < depth; k += kRun<T>) {
    const Index end = std::min(k + kRun<T>, depth);
    int r = 0;
    for (; r + R <= count; r += R) {
      // The processor cannot follow a whole tile's rows at once, so ask for their next run.
      for (Index next = end; next < std::min(end + kRun<T>, depth); next += 64 / sizeof(T)) {
        for (int i = 0; i < R; ++i) __builtin_prefetch(rows[r + i] + next, 0, 2);
      }
      dense_block<kind, R, N>(lines, k, end, rows + r, out + r * W);
    }
    for (; r + 3 <= count; r += 3) dense_block<kind, 3, N>(lines, k, end, rows + r, out + r * W);
    for (; r < count; ++r) dense_block<kind, 1, N>(lines, k, end, rows + r, out + r * W);
  }
}

// `dense_sums` of products, for lines of which only so many vectors are in use.
template <typename T, int kind = kLinear>
auto linear_sums(Index vectors) {
  return vectors > 2   ? dense_sums<kind, T>
         : vectors > 1 ? dense_sums<kind, T, 2>
                       : dense_sums<kind, T, 1>;
}

template <typename T>
GPUSVM_INLINE void locate_rows(const ConvertedRows<T>& rows, RowList ids, const T** dense) {
  for (Index r = 0; r < ids.count; ++r) dense[r] = rows.values + ids[r] * rows.n_features;
}

// A stretch of the features' share of a tile's dot products. A panel's empty vectors cost nothing.
template <typename T>
void dense_products(const Panel<T>& panel, const ConvertedRows<T>& rows, RowList ids, Index begin,
                    Index end, T* out) {
  const T* dense[kTileRows];
  locate_rows(rows, ids, dense);
  const Index vectors = ceil_div(panel.ids.count, kLanes<T>);
  auto sums = linear_sums<T>(vectors);
#ifdef __SSE2__
  if constexpr (sizeof(T) == 4) {
    if (rows.steps)
      sums = kMixesPanels ? linear_sums<T, kMixedWords>(vectors) : linear_sums<T, kWords>(vectors);
  }
#endif
  sums(panel.values, begin, end, dense, int(ids.count), out);
}

// out = sum over k of values[k] * line(k), or for a distance kernel the lanes' distance from that
// sparse row, less their norms. Two sets of sums hide the latency of the additions.
template <int kind, typename T, typename Line>
GPUSVM_INLINE void sparse_sum(const T* values, Index count, Line&& line, T* out) {
  Vec<T> even[kVectors], odd[kVectors];
  const auto add = [&](Vec<T>* sums, Index k) __attribute__((always_inline)) {
    const T* from = line(k);
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> lanes = load(from + v * kLanes<T>);
      sums[v] = add_term<kind>(sums[v], lanes, Vec<T>(values[k]));
      if constexpr (kind != kLinear) sums[v] -= xsimd::abs(lanes);
    }
  };
  Index k = 0;
  do {
    const bool first = k == 0;
    const Index end = std::min(k + 2 * kRun<T>, count);
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) even[v] = odd[v] = Vec<T>(0);
    for (; k + 2 <= end; k += 2) add(even, k), add(odd, k + 1);
    if (k < end) add(even, k++);
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) store_run(even[v] + odd[v], first, out + v * kLanes<T>);
  } while (k < count);
}

template <int kind, typename T>
void sparse_sums(const Panel<T>& panel, const ConvertedRows<T>& rows, RowList ids, T* out) {
  const T* lines = panel.values;
  const std::int32_t* slots = panel.slots;
  for (Index r = 0; r < ids.count; ++r, out += kWidth<T>) {
    const Index first = rows.starts[ids[r]], count = rows.starts[ids[r] + 1] - first;
    const std::int32_t* features = rows.indices + first;
    const auto line = [&](Index k) { return lines + Index(slots[features[k]]) * kWidth<T>; };
    const auto own_line = [&](Index k) { return lines + Index(features[k]) * kWidth<T>; };
    slots ? sparse_sum<kind>(rows.values + first, count, line, out)
          : sparse_sum<kind>(rows.values + first, count, own_line, out);
    if constexpr (kind != kLinear) {
      for (int lane = 0; lane < kWidth<T>; ++lane) {
        out[lane] = std::max(out[lane] + panel.norms[lane], T(0));
      }
    }
  }
}

// Distances by direct differences. A sparse row is first scattered over the panel's lines.
template <int kind, typename T>
void direct_distances(const Panel<T>& panel, const ConvertedRows<T>& rows, RowList ids, T* out) {
  if (!rows.sparse) {
    const T* dense[kTileRows];
    locate_rows(rows, ids, dense);
    return dense_sums<kind>(panel.values, 0, panel.n_lines, dense, ids.count, out);
  }
  std::vector<T> dense_row;
  for (Index r = 0; r < ids.count; ++r, out += kWidth<T>) {
    dense_row.assign(panel.n_lines, 0);
    double outside = 0;
    for (Index k = rows.starts[ids[r]]; k < rows.starts[ids[r] + 1]; ++k) {
      const std::int32_t slot = rows.narrow ? rows.indices[k] : panel.slots[rows.indices[k]];
      slot || rows.narrow ? dense_row[slot] = rows.values[k]
                          : outside += norm_term(rows.values[k], kind);
    }
    const T* row = dense_row.data();
    dense_sums<kind>(panel.values, 0, panel.n_lines, &row, 1, out);
    for (int lane = 0; lane < kWidth<T>; ++lane) out[lane] += T(outside);
  }
}

template <typename T, typename Map>
GPUSVM_INLINE void map_tile(T* values, Index count, Map&& map) {
  for (Index r = 0; r < count; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v, values += kLanes<T>) {
      map(load(values), r, v).store_unaligned(values);
    }
  }
}

// Turns `count` lines of dot products or distances into kernel values. For the expanded RBF,
// norms(factor)(r, v) gives the sums of the two rows' norms, times that factor.
template <typename T, typename Norms>
GPUSVM_INLINE void finish_lines(const Formula& formula, const ConvertedRows<T>& rows, Index count,
                                Norms&& norms, T* out) {
  using V = Vec<T>;
  const int kind = formula.kind;
  const V gamma(T(formula.gamma)), coef0(T(formula.coef0)), scale(T(-formula.gamma * kLog2e));
  if (rows.direct || absolute_norm(kind)) {
    // A distance may have overflowed, and zero times infinity would lose the value 1.
    const V largest(std::numeric_limits<T>::max());
    map_tile(out, count, [&](V distance, Index, int) {
      return decay<VectorMath>(xsimd::min(distance, largest), scale);
    });
  } else if (kind == kRbf) {
    const V twice_scale = T(-2) * scale;
    const auto offset = norms(scale.get(0));
    map_tile(out, count, [&](V dot, Index r, int v) __attribute__((always_inline)) {
      return expanded_rbf<VectorMath>(dot, twice_scale, offset(r, v));
    });
  } else if (kind == kPoly) {
    const int degree = formula.degree;
    map_tile(out, count, [&](V dot, Index, int) { return polynomial(dot, gamma, coef0, degree); });
  } else if (kind == kSigmoid) {
    map_tile(out, count, [&](V dot, Index, int) { return sigmoid<VectorMath>(dot, gamma, coef0); });
  }
}

// From the integer sums of rounded points to their dot products, alike for either order of the two.
inline void scale_sums(RowList lanes, const ConvertedRows<float>& rows, RowList ids, float* out) {
  constexpr int L = kLanes<float>;
  float steps[kWidth<float>] = {};
  std::uint32_t crosses[kWidth<float>] = {};
  for (Index i = 0; i < lanes.count; ++i)
    steps[i] = rows.steps[lanes[i]], crosses[i] = rows.crosses[lanes[i]];
  for (Index r = 0; r < ids.count; ++r, out += kWidth<float>) {
    const float step = rows.steps[ids[r]];
    const std::uint32_t cross = rows.crosses[ids[r]];
    map_tile(out, 1, [&](Vec<float> sum, Index, int v) __attribute__((always_inline)) {
      Words whole = as_words(sum);
      if (takes_identity(kMixesPanels, v)) whole += load(crosses + v * L) + cross;
      return xsimd::to_float(xsimd::bitwise_cast<std::int32_t>(whole)) *
             (load(steps + v * L) * step);
    });
  }
}

template <typename T>
void finish_tile(const Formula& formula, const Panel<T>& panel, const ConvertedRows<T>& rows,
                 RowList ids, T* out) {
  if constexpr (sizeof(T) == 4) {
    if (rows.steps) scale_sums(panel.ids, rows, ids, out);
  }
  Vec<T> lanes[kVectors];
  T own[kTileRows];
  const auto norms = [&](T factor) __attribute__((always_inline)) {
    for (int v = 0; v < kVectors; ++v) lanes[v] = load(panel.norms + v * kLanes<T>) * factor;
    for (Index r = 0; r < ids.count; ++r) own[r] = rows.norms[ids[r]] * factor;
    return [&](Index r, int v) __attribute__((always_inline)) { return lanes[v] + own[r]; };
  };
  finish_lines(formula, rows, ids.count, norms, out);
}

// The dot products or distances between stored rows and a panel.
template <typename T>
GPUSVM_INLINE void start_tile(const Panel<T>& panel, const ConvertedRows<T>& rows, RowList ids,
                              T* out) {
  const int kind = rows.kind;
  if (rows.direct) {
    (kind == kRbf    ? direct_distances<kRbf, T>
     : kind == kChi2 ? direct_distances<kChi2, T>
                     : direct_distances<kLaplacian, T>)(panel, rows, ids, out);
  } else if (rows.sparse) {
    (kind == kLaplacian ? sparse_sums<kLaplacian, T>
     : kind == kChi2    ? sparse_sums<kChi2, T>
                        : sparse_sums<kLinear, T>)(panel, rows, ids, out);
  } else {
    dense_products(panel, rows, ids, 0, panel.n_lines, out);
  }
}

// out[r][lane] = K(stored row ids[r], the panel's row `lane`), for at most kTileRows rows.
template <typename T>
void kernel_tile(const Formula& formula, const Panel<T>& panel, const ConvertedRows<T>& rows,
                 RowList ids, T* out) {
  start_tile(panel, rows, ids, out);
  finish_tile(formula, panel, rows, ids, out);
}

// Sums within a tile are taken in T; tiles add up in double.
template <typename T>
GPUSVM_INLINE void add_lanes(const T* __restrict sums, Index count, double* __restrict totals) {
  for (Index i = 0; i < count; ++i) totals[i] += sums[i];
}

// totals[lane] += sum over r of weights[r] * line(r)[lane].
template <typename T, typename Line>
GPUSVM_INLINE void add_weighted(const T* weights, Index count, Line&& line, double* totals) {
  alignas(64) T sums[kWidth<T>];
  sparse_sum<kLinear>(weights, count, line, sums);
  add_lanes(sums, kWidth<T>, totals);
}

}  // namespace gpusvm
