// One-vs-one bookkeeping, as `VoteCounter` in backends/protocol.py defines it.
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

// Fills `scores` or `winners`, whichever is not null. With an `error` above zero, only pairs won by
// more than that count, and the winner is -1 if the other pairs could give a rival as many votes.
// Launch: `lanes` threads a row, a power of two up to 32, which share its classes.
extern "C" __global__ void count_votes(const void* values, Index is_double, Index rows,
                                       Index classes, const int* __restrict__ rank, Index lanes,
                                       double error, void* scores, int* __restrict__ winners) {
  const Index row = thread_number() / lanes, first = row * (classes * (classes - 1) / 2);
  Index best = -1;  // votes, and then a low rank, come first
  Index best_possible = -1, rival_possible = -1;
  int winner = 0;
  const auto meet = [&](Index standing, Index possible, int other) {
    rival_possible = max(rival_possible, standing > best ? best_possible : possible);
    if (standing > best) best = standing, best_possible = possible, winner = other;
  };
  for (int own = threadIdx.x % lanes; own < classes && row < rows; own += lanes) {
    int votes = 0, unsure = 0;
    double confidence = 0;
    for (int other = 0; other < classes; ++other) {
      if (other == own) continue;
      const Index pair = pair_of(min(own, other), max(own, other), classes);
      const double value = load(values, is_double, first + pair);
      const double lead = own < other ? value : -value;
      const bool takes_zero = error == 0 && (scores ? own < other : rank[own] > rank[other]);
      votes += lead > error || (lead == 0 && takes_zero);
      unsure += !(fabs(lead) > error);
      confidence += lead;
    }
    if (scores) {
      const double squashed = confidence / (3 * (fabs(confidence) + 1));
      store(scores, is_double, row * classes + own, votes + squashed);
    }
    const Index standing = (votes + 1) * classes - rank[own];
    meet(standing, standing + unsure * classes, own);
  }
  for (int offset = 1; offset < lanes; offset *= 2) {
    const auto theirs = [&](auto value) { return __shfl_xor_sync(kAllLanes, value, offset); };
    const Index standing = theirs(best), possible = theirs(best_possible);
    const int other = theirs(winner);
    rival_possible = max(rival_possible, theirs(rival_possible));
    meet(standing, possible, other);
  }
  if (error > 0 && rival_possible >= best) winner = -1;
  if (winners && row < rows && threadIdx.x % lanes == 0) winners[row] = winner;
}

}  // namespace gpusvm
