// Sets *refused if any value is not finite or lies below `lowest`, and replaces it by zero. The
// kernels queued behind this one then see valid input, and the host need not wait for the verdict.
//
// Launch: any grid. Threads that find a fault all store the same flag.
extern "C" __global__ void screen_values(REAL* __restrict__ values, long long count, double lowest,
                                         int* __restrict__ refused) {
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    if (!(isfinite(values[i]) && values[i] >= REAL(lowest))) {
      values[i] = 0;
      *refused = 1;
    }
  }
}
