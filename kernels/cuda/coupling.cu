// Pairwise coupling, as `VoteCounter.probabilities` in backends/protocol.py defines it.
#include "common/coupling.h"
#include "instructions.h"

namespace gpusvm {

// One row's scratch. Neighbouring rows are neighbours in memory, so that a warp's reads coalesce.
struct Strided {
  double* data;
  Index stride;

  __device__ double& operator[](Index i) const { return data[i * stride]; }
  __device__ Strided operator+(Index i) const { return {data + i * stride, stride}; }
};

struct ScalarMath {
  static __device__ double exp(double x) { return ::exp(x); }
  static __device__ double abs(double x) { return fabs(x); }
  static __device__ double max(double x, double y) { return fmax(x, y); }
  static __device__ double min(double x, double y) { return fmin(x, y); }
  static __device__ double where(bool mask, double x, double y) { return mask ? x : y; }
  static __device__ bool any(bool mask) { return mask; }
};

// Launch: a thread for each row. `scratch` holds classes * (classes + 2) values for each.
extern "C" __global__ void couple_rows(const double* values, Index rows, Index classes,
                                       const int* rank, const double* terms, double limit,
                                       Index iterate, double* scratch, double* out) {
  const Index row = thread_number();
  if (row >= rows) return;
  const double* own = values + row * (classes * (classes - 1) / 2);
  const Strided room{scratch + row, rows};
  couple<double, ScalarMath>(
      classes, rank, terms, limit, iterate, [&](Index p) { return own[p]; }, room);
  for (Index c = 0; c < classes; ++c) out[row * classes + c] = room[rank[c]];
}

}  // namespace gpusvm
