// out[part, k, row] = sum over that part of a CSR row of x * V[k, column], or of x * x * V.
//
// Launch:    blocks of kThreads; `lanes`, a power of two up to kThreads, threads share a row.
//            blockIdx.x runs over problems first, so that blocks which read the same rows run
//            together and find them in L2. gridDim.y splits long rows into parts.
// Precision: entries are REAL; products and sums are double.
// Order:     fixed, without atomics, unlike cuSPARSE's transposed product.
constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads)
    csr_product(const REAL* __restrict__ values, const int* __restrict__ columns,
                const int* __restrict__ offsets, long long n_rows, long long n_columns,
                const double* __restrict__ V, long long problems, long long lanes,
                long long squared, double* __restrict__ out) {
  __shared__ double sums[kThreads];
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
  for (int half = width / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) sums[threadIdx.x] = sum;
    // One barrier a step is enough: each step writes slots that no earlier one reads.
    __syncthreads();
    if (lane < half) sum += sums[threadIdx.x + half];
  }
  if (lane == 0 && row < n_rows) out[(blockIdx.y * problems + k) * n_rows + row] = sum;
}
