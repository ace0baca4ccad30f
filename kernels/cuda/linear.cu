// Products of a data matrix with a batch of vectors V, one for each problem.
//
// Launch:    blocks of kThreads; `lanes` is a power of two up to kThreads. blockIdx.x runs over
//            problems first, so that blocks which read the same rows find them in L2.
// Precision: entries are REAL; products and sums are double.
// Order:     fixed, without atomics, unlike cuSPARSE's transposed product.
constexpr int kThreads = 256;
constexpr int kBlocks = 4;  // for each multiprocessor; left to aim for more, the assembler spills

// Adds up groups of `count` threads that lie `step` apart. The first of each gets the total.
__device__ __forceinline__ double fold(double sum, int count, int step) {
  __shared__ double sums[kThreads];
  const int place = threadIdx.x / step % count;
  for (int half = count / 2; half > 0; half /= 2) {
    if (place >= half && place < 2 * half) sums[threadIdx.x] = sum;
    // One barrier a step is enough: each step writes slots that no earlier one reads.
    __syncthreads();
    if (place < half) sum += sums[threadIdx.x + half * step];
  }
  return sum;
}

// out[part, k, row] = sum over that part of a CSR row of x * V[k, column], or of x * x * V.
// `lanes` threads share a row, and gridDim.y splits long rows into parts.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    csr_product(const REAL* __restrict__ values, const int* __restrict__ columns,
                const long long* __restrict__ offsets, long long n_rows, long long n_columns,
                const double* __restrict__ V, long long problems, long long lanes,
                long long squared, double* __restrict__ out) {
  const int width = lanes, lane = threadIdx.x % width;
  const long long k = blockIdx.x % problems;
  const long long row = blockIdx.x / problems * (kThreads / width) + threadIdx.x / width;

  double sum = 0;
  if (row < n_rows) {
    const double* v = V + k * n_columns;
    const long long end = offsets[row + 1], stride = lanes * gridDim.y;
    for (long long e = offsets[row] + lanes * blockIdx.y + lane; e < end; e += stride) {
      const double x = values[e];
      sum += (squared ? x * x : x) * v[columns[e]];
    }
  }
  sum = fold(sum, width, 1);
  if (lane == 0 && row < n_rows) out[(blockIdx.y * problems + k) * n_rows + row] = sum;
}

// out[k, row] = sum over columns of X[row, column] * V[k, column]. Up to 32 `lanes` share a row.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    dense_product(const REAL* __restrict__ X, long long n_rows, long long n_columns,
                  const double* __restrict__ V, long long problems, long long lanes,
                  double* __restrict__ out) {
  const unsigned width = lanes, lane = threadIdx.x % width, k = blockIdx.x % unsigned(problems);
  const long long block = blockIdx.x / unsigned(problems);
  const long long row = block * (kThreads / width) + threadIdx.x / width;

  double sum = 0;
  if (row < n_rows) {
    const REAL* x = X + row * n_columns;
    const double* v = V + k * n_columns;
    const unsigned end = n_columns;
#pragma unroll 8
    for (unsigned j = lane; j < end; j += width) sum += x[j] * v[j];
  }
  for (int half = width / 2; half > 0; half /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, half);
  if (lane == 0 && row < n_rows) out[k * n_rows + row] = sum;
}

// out[s, k, column] = sum over slab s of the rows of X[row, column] * V[k, row], or of X * X * V.
// A block takes `lanes` columns of the `slab` rows that blockIdx.y picks.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    dense_transposed_product(const REAL* __restrict__ X, long long n_rows, long long n_columns,
                             const double* __restrict__ V, long long problems, long long lanes,
                             long long slab, long long squared, double* __restrict__ out) {
  const int width = lanes, depth = kThreads / width;
  const long long k = blockIdx.x % problems, first = blockIdx.y * slab;
  const long long column = blockIdx.x / problems * width + threadIdx.x % width;

  double sum = 0;
  if (column < n_columns) {
    const REAL* entries = X + first * n_columns + column;
    const double* v = V + k * n_rows + first;
    const int count = min(slab, n_rows - first);
#pragma unroll 8
    for (int i = threadIdx.x / width; i < count; i += depth) {
      const double x = entries[i * n_columns];
      sum += (squared ? x * x : x) * v[i];
    }
  }
  sum = fold(sum, depth, width);
  if (threadIdx.x < width && column < n_columns) {
    out[(blockIdx.y * problems + k) * n_columns + column] = sum;
  }
}
