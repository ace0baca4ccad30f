// Prepares the rows and weights for the tile kernel, and collects its sums.
#include "operands.h"
#include "pairs.h"

namespace gpusvm {

// A matrix as the caller has it: row-major, or CSR if `indptr` is given.
struct RawMatrix {
  const void* data;
  Index is_double, rows, features;
  const Index* indptr;
  const int* indices;

  __device__ double operator[](Index i) const { return load(data, is_double, i); }
};

// Squared norms outside [low, high] are unsafe, though zero never is.
struct NormCheck {
  double low, high;
  unsigned long long* counters;  // the count of unsafe rows, then the bits of the largest norm
  int* unsafe;                   // their numbers, in no fixed order; may be null
};

constexpr int kRowLanes = 8;

// The halves keep 22 bits, so a float's 24 are enough to start from.
__device__ __forceinline__ void split_in_halves(float x, unsigned short& high,
                                                unsigned short& low) {
  const unsigned short rounded = to_half(x);
  high = rounded, low = to_half(x - from_half(rounded));
}

// Sets *refused if any value is not finite, or is negative without `signed_values`. With `replace`,
// those become zeros, so that the kernels queued behind see valid input and the host need not wait.
// It tests bits, since comparing doubles takes most GPUs as long as reading them.
// Launch: any grid. Without `replace`, a grid of one block also clears the flag.
extern "C" __global__ void screen_values(void* values, Index is_double, Index count,
                                         Index signed_values, Index replace,
                                         int* __restrict__ refused) {
  const Index step = Index(gridDim.x) * blockDim.x;
  using Bits = unsigned long long;
  const Bits exponent = Bits(is_double ? 0x7ff : 0x7f8) << 52, minus_zero = Bits(1) << 63;
  const auto is_fault = [&](Index i) {
    const Bits bits = is_double ? static_cast<const Bits*>(values)[i]
                                : Bits(static_cast<const unsigned*>(values)[i]) << 32;
    return (bits & exponent) == exponent || (!signed_values && bits > minus_zero);
  };
  bool faulty = false;
#pragma unroll 8
  for (Index i = thread_number(); i < count; i += step) faulty |= is_fault(i);
#pragma unroll 1
  for (Index i = thread_number(); faulty && replace && i < count; i += step) {
    if (is_fault(i)) store(values, is_double, i, 0);
  }
  faulty = __syncthreads_or(faulty);
  if (threadIdx.x == 0 && (faulty || (gridDim.x == 1 && !replace))) *refused = faulty;
}

// Sets *faulty unless each row's columns rise within [0, columns). Launch: kRowLanes threads a row.
extern "C" __global__ void check_columns(const int* indptr, const int* indices, Index rows,
                                         Index columns, int* faulty) {
  const Index row = thread_number() / kRowLanes;
  if (row >= rows) return;
  const Index begin = indptr[row];
#pragma unroll 1
  for (Index i = begin + threadIdx.x % kRowLanes; i < indptr[row + 1]; i += kRowLanes) {
    if (indices[i] <= (i > begin ? indices[i - 1] : -1) || indices[i] >= columns) *faulty = 1;
  }
}

// The mean of every `step`-th row, in x's precision: a double for each feature, and then a pair for
// each. Launch: kRowLanes threads a feature.
extern "C" __global__ void find_centre(RawMatrix x, Index step, double* __restrict__ centre) {
  const Index feature = thread_number() / kRowLanes, count = (x.rows + step - 1) / step;
  double sum = 0;
  if (feature < x.features) {
#pragma unroll 4
    for (Index i = threadIdx.x % kRowLanes; i < count; i += kRowLanes) {
      sum += x[i * step * x.features + feature];
    }
  }
  for (int offset = 1; offset < kRowLanes; offset *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, offset);
  }
  if (feature >= x.features || threadIdx.x % kRowLanes) return;
  centre[feature] = x.is_double ? sum / count : widen(float(sum / count));
  reinterpret_cast<Pair*>(centre + x.features)[feature] = centre[feature];
}

// Writes CSR rows into a zeroed matrix of their dtype. Launch: kRowLanes threads a row.
extern "C" __global__ void fill_dense(RawMatrix x, void* out) {
  const Index row = thread_number() / kRowLanes;
  if (row >= x.rows) return;
#pragma unroll 1
  for (Index i = x.indptr[row] + threadIdx.x % kRowLanes; i < x.indptr[row + 1]; i += kRowLanes) {
    const Index at = row * x.features + x.indices[i];
    if (x.is_double) {
      static_cast<double*>(out)[at] = x[i];
    } else {
      static_cast<float*>(out)[at] = static_cast<const float*>(x.data)[i];
    }
  }
}

// The bits of non-negative doubles order as integers, with NaN above them all.
__device__ __forceinline__ unsigned long long magnitude(double x) {
  return __double_as_longlong(x) & ~0ull >> 1;
}

__device__ __forceinline__ void check_norm(const NormCheck& check, Index row, double norm2) {
  const unsigned long long bits = magnitude(norm2);
  if (__double2hiint(check.high) < 0 || bits > magnitude(check.high) ||
      (bits < magnitude(check.low) && bits)) {
    const unsigned long long place = atomicAdd(check.counters, 1ull);
    if (check.unsafe) check.unsafe[place] = int(row);
  }
  if (!check.unsafe && bits > __ldcg(check.counters + 1)) atomicMax(check.counters + 1, bits);
}

// The sum over a row's lanes, for each of them.
template <typename T>
__device__ __forceinline__ T sum_of_lanes(T x) {
  const unsigned lanes = ((1u << kRowLanes) - 1) << (threadIdx.x % 32 & -kRowLanes);
  for (int offset = 1; offset < kRowLanes; offset *= 2) x = x + __shfl_xor_sync(lanes, x, offset);
  return x;
}

__device__ __forceinline__ float sum_of_lanes(LongSum<float> x) {
  return sum_of_lanes(Pair(x.sum, x.lost)).hi;
}

// A row less the centre, and then zeros. Floats stay floats, since most GPUs' doubles are slow.
struct CentredRow {
  const RawMatrix& x;
  const double* centre;
  Index begin, length;

  __device__ __forceinline__ double wide(Index f) const {
    if (f >= length) return 0;
    return centre ? x[begin + f] - centre[f] : x[begin + f];
  }

  __device__ __forceinline__ float narrow(Index f) const {
    if (f >= length) return 0;
    if (x.is_double) return wide(f);
    const Pair middle = centre ? reinterpret_cast<const Pair*>(centre + x.features)[f] : Pair(0);
    return static_cast<const float*>(x.data)[begin + f] - middle.hi - middle.lo;
  }

  // With `single`, only as accurate as a float, but still of a double's range.
  __device__ __forceinline__ double squared_norm(bool single) const {
    if (single) {
      LongSum<float> squares;
#pragma unroll 4
      for (Index f = threadIdx.x % kRowLanes; f < length; f += kRowLanes) {
        const float value = narrow(f);
        squares.add(value, value);
      }
      const float sum = sum_of_lanes(squares);
      if (sum > 1e-28f && sum < 1e36f) return widen(sum);
    }
    double sum = 0;
#pragma unroll 4
    for (Index f = threadIdx.x % kRowLanes; f < length; f += kRowLanes) {
      sum = fma(wide(f), wide(f), sum);
    }
    return sum_of_lanes(sum);
  }
};

enum Number { kFloat, kDouble, kPair };  // as `NUMBERS` in backends/cuda/operands.py

// Rounds the row to high halves, and gives the squares of the result's norm and of the change.
__device__ __forceinline__ Vector<float, 2> round_row(const CentredRow& row, float scale_up,
                                                      unsigned short* out, Index width) {
  LongSum<float> squares, changes;
#pragma unroll 2
  for (Index f = threadIdx.x % kRowLanes; f < width; f += kRowLanes) {
    const float value = row.narrow(f) * scale_up;
    const unsigned short half = out[f & ~48 | (f & 16) << 1 | (f & 32) >> 1] = to_half(value);
    const float point = from_half(half);
    squares.add(point, point), changes.add(value - point, value - point);
  }
  return {sum_of_lanes(squares), sum_of_lanes(changes)};
}

// Centres, checks and packs the rows in `selection`; any of the three may be left out by a null.
// A CSR matrix can only be checked. Launch: kRowLanes threads a row.
//
// A centred row with a squared norm beyond `far` is packed as zeros with an infinite norm, which
// makes its RBF entries 0 where products would overflow. High halves stand for a point of their
// own: `roundings`, if given, gets its norm and a bound on its distance from the row.
extern "C" __global__ void pack_rows(RawMatrix x, RowSelection selection,
                                     const double* __restrict__ centre, double far, NormCheck check,
                                     Index method, Index number, char* __restrict__ packed,
                                     Index stride, void* terms, Vector<float, 2>* roundings) {
  const Index position = thread_number() / kRowLanes;
  const int lane = threadIdx.x % kRowLanes;
  if (position >= selection.count_of(0)) return;
  const Index source = selection.row_at(position);
  CentredRow row{x, centre, x.indptr ? x.indptr[source] : source * x.features, x.features};
  if (x.indptr) row.length = x.indptr[source + 1] - row.begin;

  double norm2 = row.squared_norm(number == kFloat);
  if (check.counters && lane == 0) check_norm(check, position, norm2);
  if (!packed) return;
  const bool is_far = centre && magnitude(norm2) > magnitude(far);
  if (is_far) norm2 = infinity<double>(), row.length = 0;

  char* out = packed + position * stride;
  if (number == kDouble) {
#pragma unroll 2
    for (Index f = lane; f < stride / 8; f += kRowLanes) {
      reinterpret_cast<double*>(out)[f] = row.wide(f);
    }
    if (lane == 0) static_cast<Vector<double, 2>*>(terms)[position] = {norm2, 1.0};
    return;
  }
  if (number == kPair) {  // scaled to a norm just under 1
    const Pair squares = norm2;
    const float factor = rsqrtf(fmaxf(is_far ? 1 : squares.hi, 1e-30f)) * (1 - 0x1p-20f);
#pragma unroll 1
    for (Index f = lane; f < stride / 8; f += kRowLanes) {
      reinterpret_cast<Pair*>(out)[f] = Pair(row.wide(f)) * Pair(factor, 0);
    }
    const float inverse = 1 / factor;
    const Pair scale = Pair::tidy(inverse, __fmul_rn(fmaf(-inverse, factor, 1), inverse));
    if (lane == 0) static_cast<Vector<Pair, 2>*>(terms)[position] = {{squares, scale}};
    return;
  }

  // A power of two that brings the norm near 2^13, where both halves are normal numbers.
  const int exponent = max(min(((__double2hiint(norm2) >> 20) - 1023) / 2 - 13, 100), -100);
  const float scale_up = __int_as_float((127 - exponent) << 23);
  const float scale = row.length ? __int_as_float((127 + exponent) << 23) : 0.f;
  float stored_norm2 = norm2;
  if (method == kHighHalves) {
    const auto sums = round_row(row, scale_up, reinterpret_cast<unsigned short*>(out), stride / 2);
    if (!is_far) stored_norm2 = sums.at[0] * scale * scale;
    // The last two terms cover the rounding of the centred row, and values that were flushed.
    const float norm = sqrtf(sums.at[0]) * scale;
    const float moved = sqrtf(sums.at[1]) * scale + 0x1p-22f * norm + 1e-30f;
    if (roundings && lane == 0) roundings[position] = {norm, is_far ? infinity<float>() : moved};
  } else {
#pragma unroll 2
    for (Index f = lane; f < stride / 4; f += kRowLanes) {
      if (method == kSplitHalves) {
        unsigned short* chunk = reinterpret_cast<unsigned short*>(out + f / 32 * kChunkBytes);
        split_in_halves(row.narrow(f) * scale_up, chunk[f % 32], chunk[f % 32 + 32]);
      } else {
        reinterpret_cast<float*>(out)[f] = row.narrow(f);
      }
    }
  }
  if (lane == 0) static_cast<Vector<float, 2>*>(terms)[position] = {stored_norm2, scale};
}

// Launch: a thread for each value.
extern "C" __global__ void make_pairs(const void* values, Index is_double, Index count,
                                      Pair* __restrict__ out) {
  const Index i = thread_number();
  if (i < count) out[i] = load(values, is_double, i);
}

// Lays out V for the tile kernel, as sums.h says; split if each segment's `largest` are given.
// Launch: a thread for each (segment, row, column), the columns padded to whole passes.
extern "C" __global__ void pack_weights(RawMatrix v, RowSelection segments, Index n_segments,
                                        Index passes, Index width,
                                        const double* __restrict__ largest, void* packed,
                                        Index is_double) {
  const Index column = thread_number() % (passes * width),
              rest = thread_number() / (passes * width);
  const Index segment = rest / segments.size, offset = rest % segments.size;
  if (segment >= n_segments || offset >= segments.count_of(segment)) return;
  const Index row = segments.begin_of(segment) + offset;
  const bool padding = column >= v.features;
  const double weight = padding ? 0.0 : v[row * v.features + column];
  if (largest) {
    const double scale = padding ? 0.0 : weight_scale(largest[segment * v.features + column]);
    unsigned short* high =
        static_cast<unsigned short*>(packed) + (column / 8 * 2 * v.rows + row) * 8 + column % 8;
    split_in_halves(weight * scale, high[0], high[8 * v.rows]);
  } else {
    store(packed, is_double, (column / width * v.rows + row) * width + column % width, weight);
  }
}

// Adds up each entry's slabs in order, and undoes the scaling of split weights if there are any.
// Launch: a thread for each (problem, row, weight).
extern "C" __global__ void collect_sums(Partials partials, RowSelection rows, RowSelection columns,
                                        Index problems, Index weights,
                                        const double* __restrict__ largest, Target target,
                                        Index is_double) {
  const Index entry = thread_number(), weight = entry % weights;
  const Index row = entry / weights % rows.size, problem = entry / weights / rows.size;
  if (problem >= problems || row >= rows.count_of(problem)) return;
  double sum = partials.total(problem, columns.count_of(problem), row, weight);
  if (largest) sum /= weight_scale(largest[problem * weights + weight]) * (1 << kEntryBits);
  store(target.data, is_double, target.offset(problem, row) + weight, sum);
}

// largest[p, c] = the largest magnitude among x[i * step + c] for problem p's rows i, as the bits
// of a double.
// Launch: any number of threads along x, and of blocks along y.
extern "C" __global__ void find_largest(RawMatrix x, RowSelection rows, Index step, Index problems,
                                        Index columns, unsigned long long* largest) {
  for (Index at = blockIdx.y; at < problems * columns; at += gridDim.y) {
    const Index first = rows.begin_of(at / columns) * step + at % columns;
    const Index count = rows.count_of(at / columns);
    double found = 0;
#pragma unroll 1
    for (Index i = thread_number(); i < count; i += Index(gridDim.x) * blockDim.x) {
      found = fmax(found, fabs(x[first + i * step]));
    }
    const unsigned long long bits = __double_as_longlong(found);
    if (bits > __ldcg(largest + at)) atomicMax(largest + at, bits);
  }
}

}  // namespace gpusvm
