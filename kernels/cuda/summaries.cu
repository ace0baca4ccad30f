// Reductions of long arrays to small tables. Each block reduces one span in a fixed order, and the
// host combines the spans.
#include "duals.h"

namespace gpusvm {

constexpr int kThreads = 256;

enum Fold { kSum, kLeast };

// NaN wins, so that an overflow is noticed.
__device__ __forceinline__ double join(Fold how, double x, double y) {
  return how == kSum ? x + y : y < x || y != y ? y : x;
}

// Every thread of the block gets the result.
__device__ __noinline__ double fold(Fold how, double x) {
  __shared__ double of_warps[kThreads / 32];
  for (int offset = 1; offset < 32; offset *= 2) {
    x = join(how, x, __shfl_xor_sync(kAllLanes, x, offset));
  }
  __syncthreads();  // the last call's readers are done
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[0];
  for (int warp = 1; warp < kThreads / 32; ++warp) x = join(how, x, of_warps[warp]);
  return x;
}

// table[span] = the mean of its values, and their sum of squares about it: zero if all are equal.
// Launch: a block for each span.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_moments(const void* values, Index is_double, Index count, Index span,
                 double* __restrict__ table) {
  const Index begin = blockIdx.x * span, end = min(begin + span, count);
  const double first = load(values, is_double, begin);
  double sum = 0, squares = 0;
#pragma unroll 8
  for (Index i = begin + threadIdx.x; i < end; i += kThreads) {
    sum += load(values, is_double, i) - first;
  }
  const double mean = fold(kSum, sum) / (end - begin);
#pragma unroll 8
  for (Index i = begin + threadIdx.x; i < end; i += kThreads) {
    const double deviation = load(values, is_double, i) - first - mean;
    squares = fma(deviation, deviation, squares);
  }
  squares = fold(kSum, squares);
  if (threadIdx.x == 0) table[2 * blockIdx.x] = first + mean, table[2 * blockIdx.x + 1] = squares;
}

// The gradients of the variables that can rise and that can fall, whose extremes give the KKT gap.
// table[group, problem, span] holds the least of `rising`, the least of minus `falling`, the free
// variables' sum of gradients, and their number. `second` marks the variables of group 1.
// Launch: a block along x for each span of each problem, and along y for each group.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_kkt_extremes(Variables all, const bool* __restrict__ second, Index width, Index span,
                      double* __restrict__ rising, double* __restrict__ falling,
                      double* __restrict__ table) {
  const Index spans = (width + span - 1) / span, row = blockIdx.x / spans * width;
  const Index begin = row + blockIdx.x % spans * span, end = min(begin + span, row + width);
  double found[4] = {infinity<double>(), infinity<double>(), 0, 0};
#pragma unroll 2
  for (Index i = begin + threadIdx.x; i < end; i += kThreads) {
    if (second && second[i] != blockIdx.y) continue;
    const double coef = all.coef[i], gradient = all.gradient[i];
    const double up = rising[i] = coef < all.upper[i] ? gradient : infinity<double>();
    const double down = falling[i] = coef > all.lower[i] ? gradient : -infinity<double>();
    found[0] = join(kLeast, found[0], up), found[1] = join(kLeast, found[1], -down);
    if (up == down) found[2] += up, found[3] += 1;
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const double result = fold(k < 2 ? kLeast : kSum, found[k]);
    if (threadIdx.x == 0) table[(Index(blockIdx.y) * gridDim.x + blockIdx.x) * 4 + k] = result;
  }
}

}  // namespace gpusvm
