// One-vs-one bookkeeping, as `Tally` in backends/tally.py defines it.
#include "instructions.h"

namespace gpusvm {

// The place of the pair (i, j), for i < j.
__device__ __forceinline__ Index pair_of(Index i, Index j, Index classes) {
  return i * (2 * classes - i - 1) / 2 + j - i - 1;
}

// Launch: a thread for each of the sums, of which those of a pair's first class do the work.
extern "C" __global__ void join_pairs(const void* sums, Index sums_are_double, Index rows,
                                      Index classes, const void* intercept, void* values,
                                      Index is_double) {
  const Index at = thread_number(), width = classes * (classes - 1), row = at / width;
  const unsigned slot = at % width, others = classes - 1, i = slot / others, j = slot % others + 1;
  if (row >= rows || j <= i) return;
  const Index pair = pair_of(i, j, classes), mate = row * width + Index(j) * others + i;
  const double sum = load(sums, sums_are_double, at) + load(sums, sums_are_double, mate);
  store(values, is_double, row * (width / 2) + pair, sum + load(intercept, is_double, pair));
}

// Fills `scores` or `winners`, whichever is not null.
// Launch: `lanes` threads a row, a power of two up to 32, which share its classes.
extern "C" __global__ void count_votes(const void* values, Index is_double, Index rows,
                                       Index classes, const int* __restrict__ rank, Index lanes,
                                       void* scores, int* __restrict__ winners) {
  const Index row = thread_number() / lanes, first = row * (classes * (classes - 1) / 2);
  Index best = -1;  // votes, and then a low rank, come first
  int winner = 0;
  for (int own = threadIdx.x % lanes; own < classes && row < rows; own += lanes) {
    int votes = 0;
    double confidence = 0;
    for (int other = 0; other < classes; ++other) {
      if (other == own) continue;
      const Index pair = pair_of(min(own, other), max(own, other), classes);
      const double value = load(values, is_double, first + pair);
      const double lead = own < other ? value : -value;
      votes += lead > 0 || (lead == 0 && (scores ? own < other : rank[own] > rank[other]));
      confidence += lead;
    }
    if (scores) {
      const double squashed = confidence / (3 * (fabs(confidence) + 1));
      store(scores, is_double, row * classes + own, votes + squashed);
    }
    const Index standing = (votes + 1) * classes - rank[own];
    if (standing > best) best = standing, winner = own;
  }
  for (int offset = 1; offset < lanes; offset *= 2) {
    const Index standing = __shfl_xor_sync(kAllLanes, best, offset);
    const int rival = __shfl_xor_sync(kAllLanes, winner, offset);
    if (standing > best) best = standing, winner = rival;
  }
  if (winners && row < rows && threadIdx.x % lanes == 0) winners[row] = winner;
}

}  // namespace gpusvm
