// `Backend.log_sigmoids`. Launch: a thread for each entry of `out`, which has at least two columns.
extern "C" __global__ void log_sigmoids(const REAL* values, long long rows, long long width,
                                        const REAL* terms, REAL* out) {
  const long long at = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  const long long from = width > 1 ? at : at / 2, column = from % width;
  if (from >= rows * width) return;
  REAL odds = terms ? values[from] * terms[column] + terms[width + column] : values[from];
  if (width == 1 && at % 2 == 0) odds = -odds;
  out[at] = (odds > 0 ? 0 : odds) - log1p(exp(-fabs(odds)));
}
