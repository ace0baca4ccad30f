// Small L2-penalised problems with the hinge or the epsilon-insensitive loss, each in one block, by
// a primal-dual interior-point method (Ferris and Munson, 2002).
//
// A row's dual variable is its cost times the sum over its sides of sign * share, for shares in
// [0, 1]. Regression has both signs, and classification the target's.
//
// Launch: a block of kThreads for each problem; `width` is at most kMaxWidth.
// Layout: `columns` is X', with the bias. `scratch` is (problems, rows, kScratch).
// Order:  fixed, without atomics.
constexpr int kThreads = 256, kWarps = kThreads / 32, kMaxWidth = 48, kMaxSteps = 80;

// A share, the room above it, and the multipliers of its lower and upper bound.
struct Side {
  double share, room, lower, upper;
};

struct Row {
  Side sides[2];
  double error, shift, curvature, dual;  // the first two are z - target and its change
};
constexpr int kScratch = 12;
static_assert(sizeof(Row) == kScratch * sizeof(double));

template <typename Join>
__device__ __forceinline__ double over_warp(double value, Join join) {
  for (int half = 16; half > 0; half /= 2)
    value = join(value, __shfl_xor_sync(0xffffffffu, value, half));
  return value;
}

// Every thread gets the result.
template <typename Join>
__device__ double over_block(double value, Join join) {
  __shared__ double parts[kWarps];
  value = over_warp(value, join);
  __syncthreads();  // the last call's readers have finished
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  value = parts[0];
  for (int warp = 1; warp < kWarps; ++warp) value = join(value, parts[warp]);
  return value;
}

// Newton's step for a side whose gradient will be `gradient`, if the share is to stay at `barrier`.
__device__ __forceinline__ Side step_of(Side at, double gradient, double barrier) {
  const double below = 1 / at.share, above = 1 / at.room;
  const double move =
      (barrier * (below - above) - gradient) / (at.lower * below + at.upper * above);
  return {move, -move, (barrier - at.lower * move) * below - at.lower,
          (barrier + at.upper * move) * above - at.upper};
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    interior_point(const double* __restrict__ columns, long long n_rows, long long n_columns,
                   const double* __restrict__ targets, const double* __restrict__ costs,
                   long long n_sides, double epsilon, Row* scratch, double* W, double* duals) {
  __shared__ double system[kMaxWidth][kMaxWidth + 1], w[kMaxWidth], change[kMaxWidth];
  const int n = n_rows, width = n_columns, sides = n_sides, own = threadIdx.x;
  const double *target = targets + blockIdx.x * n_rows, *cost = costs + blockIdx.x * n_rows;
  Row* rows = scratch + blockIdx.x * n_rows;
  const auto plus = [](double a, double b) { return a + b; };
  const auto sign = [&](int i, int side) { return sides == 1 ? target[i] : 1.0 - 2 * side; };

  double total = 0, size = 0;
  for (int i = own; i < n; i += kThreads) total += cost[i], size += cost[i] * fabs(target[i]);
  total = over_block(total, plus), size = over_block(size, plus) / total + epsilon + 1e-100;
  if (own < width) w[own] = 0;
  for (int i = own; i < n; i += kThreads) {
    rows[i].error = -target[i];
    for (int side = 0; side < sides; ++side) {
      const double gradient = epsilon - sign(i, side) * target[i];
      rows[i].sides[side] = {0.5, 0.5, fmax(gradient, 0.0) + size, fmax(-gradient, 0.0) + size};
    }
  }

  double barrier = size / 4;
  for (int step = 0; step < kMaxSteps && barrier > 1e-11 * size; ++step) {
    for (int i = own; i < n; i += kThreads) {
      double curvature = 0, dual = 0;
      for (int side = 0; side < sides; ++side) {
        const Side at = rows[i].sides[side];
        const double gradient = sign(i, side) * rows[i].error + epsilon;
        curvature += 1 / (at.lower / at.share + at.upper / at.room);
        dual += sign(i, side) * (at.share + step_of(at, gradient, barrier).share);
      }
      rows[i].curvature = cost[i] * curvature, rows[i].dual = cost[i] * dual;
    }
    __syncthreads();
    // A warp sums each entry of I + X' diag(curvature) X, and of the right-hand side beside it.
    for (int entry = own / 32; entry < width * (width + 1); entry += kWarps) {
      const int a = entry / (width + 1), b = entry % (width + 1);
      if (b < a) continue;
      double sum = 0;
      for (int i = own % 32; i < n; i += 32)
        sum += columns[a * n + i] *
               (b < width ? columns[b * n + i] * rows[i].curvature : rows[i].dual);
      sum = over_warp(sum, plus);
      if (own % 32 == 0) system[a][b] = b < width ? sum + (a == b) : sum - w[a];
      if (own % 32 == 0 && a < b && b < width) system[b][a] = sum;
    }
    __syncthreads();
    // Gauss-Jordan. A step changes neither its pivot's row nor its column, and only rounding can
    // take a pivot below one.
    for (int k = 0; k < width; ++k) {
      const double inverse = 1 / fmax(system[k][k], 1.0);
      for (int entry = own; entry < width * (width - k); entry += kThreads) {
        const int a = entry % width, b = k + 1 + entry / width;
        if (a != k) system[a][b] -= system[a][k] * inverse * system[k][b];
      }
      __syncthreads();
    }
    if (own < width) change[own] = system[own][width] / fmax(system[own][own], 1.0);
    __syncthreads();

    const auto step_at = [&](int i, int side) {
      const double gradient = sign(i, side) * (rows[i].error + rows[i].shift) + epsilon;
      return step_of(rows[i].sides[side], gradient, barrier);
    };
    double steepest = 0.99;  // the largest fall of any variable, as a share of it
    for (int i = own; i < n; i += kThreads) {
      double shift = 0;
      for (int a = 0; a < width; ++a) shift += columns[a * n + i] * change[a];
      rows[i].shift = shift;
      for (int side = 0; side < sides; ++side) {
        const Side at = rows[i].sides[side], by = step_at(i, side);
        steepest = fmax(steepest, fmax(fmax(-by.share / at.share, -by.room / at.room),
                                       fmax(-by.lower / at.lower, -by.upper / at.upper)));
        if (!isfinite(by.lower + by.upper)) steepest = 1e300;
      }
    }
    const double length =
        0.99 / over_block(steepest, [](double a, double b) { return fmax(a, b); });
    if (length < 1e-100) break;

    double gap = 0;
    for (int i = own; i < n; i += kThreads) {
      for (int side = 0; side < sides; ++side) {
        const Side by = step_at(i, side);
        Side& at = rows[i].sides[side];
        at.share += length * by.share, at.room += length * by.room;
        at.lower += length * by.lower, at.upper += length * by.upper;
        gap += cost[i] * (at.share * at.lower + at.room * at.upper);
      }
      rows[i].error += length * rows[i].shift;
    }
    if (own < width) w[own] += length * change[own];
    // After a short step, aim nearer to the central path.
    const double share = 0.05 + 0.5 * (1 - length) * (1 - length);
    barrier = share * over_block(gap, plus) / (2 * sides * total);
  }

  if (own < width) W[blockIdx.x * width + own] = w[own];
  for (int i = own; i < n; i += kThreads) {
    double dual = 0;
    for (int side = 0; side < sides; ++side) dual += sign(i, side) * rows[i].sides[side].share;
    duals[blockIdx.x * n_rows + i] = cost[i] * fmin(fmax(dual, -1.0), 1.0);
  }
}
