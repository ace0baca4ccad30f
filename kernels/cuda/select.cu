// Working-set selection, in two launches that leave everything on the device.
//
// A problem's variables are dealt into buckets. `find_candidates` finds the worst violator of each
// bucket, and `choose` takes the worst of those. That can miss a violator which shares its bucket
// with a worse one, but never the worst of all, so the gap is exact and each round makes progress.
#include "block.h"
#include "duals.h"
#include "operands.h"

namespace gpusvm {

// List 2 * group holds those that can rise, by gradient, and the next those that can fall, by its
// negative: in each, less is worse.
constexpr int kLists = 4;

// Arrays of shape (problems, lists, buckets).
struct Candidates {
  double* keys;
  int* variables;
  Index lists, buckets;
};

constexpr int kMaxSlices = 8;

// Adds the last round's sums to the gradient, and fills in the candidates.
// Launch: a block for each 32 buckets of each problem, whose warps share the buckets' variables.
extern "C" __global__ void __launch_bounds__(32 * kMaxSlices)
    find_candidates(Variables all, const ProblemState* __restrict__ problems, Partials change,
                    Candidates candidates) {
  __shared__ double shared_keys[kLists][32 * kMaxSlices];
  __shared__ int shared_variables[kLists][32 * kMaxSlices];
  const int blocks = candidates.buckets / 32, bucket = blockIdx.x % blocks * 32 + threadIdx.x % 32;
  const Index p = blockIdx.x / blocks, step = blockDim.x / 32 * candidates.buckets;
  const ProblemState problem = problems[p];
  if (problem.working == 0) return;

  double keys[kLists];
  int variables[kLists];
#pragma unroll
  for (int list = 0; list < kLists; ++list) keys[list] = infinity<double>(), variables[list] = -1;
  for (Index i = bucket + threadIdx.x / 32 * candidates.buckets; i < problem.size; i += step) {
    const Index at = problem.begin + i;
    const double coef = all.coef[at], lower = all.lower[at], upper = all.upper[at];
    const double gradient = all.gradient[at] + change.total(p, problem.moved, i, 0);
    all.gradient[at] = gradient;
#pragma unroll
    for (int list = 0; list < kLists; ++list) {
      const double key = list % 2 ? -gradient : gradient;
      const bool belongs =
          group_of(problem.per_sign, lower) == list / 2 && (list % 2 ? coef > lower : coef < upper);
      if (belongs && key < keys[list]) keys[list] = key, variables[list] = int(i);
    }
  }
#pragma unroll
  for (int list = 0; list < kLists; ++list) {
    shared_keys[list][threadIdx.x] = keys[list];
    shared_variables[list][threadIdx.x] = variables[list];
  }
  __syncthreads();
  for (int list = threadIdx.x / 32; list < candidates.lists; list += blockDim.x / 32) {
    int best = threadIdx.x % 32;
    for (int other = best + 32; other < blockDim.x; other += 32) {
      if (shared_keys[list][other] < shared_keys[list][best]) best = other;
    }
    const Index at = (p * candidates.lists + list) * candidates.buckets + bucket;
    candidates.keys[at] = shared_keys[list][best];
    candidates.variables[at] = shared_variables[list][best];
  }
}

constexpr int kChooseThreads = 512, kOwnBuckets = 8, kMaxKept = 1024;
constexpr int kRankBits = 17, kNoRank = 1 << kRankBits;

struct Least {
  double key;
};

// Orders candidates by the leading bits of their distance from the worst, whose rank is 0.
__device__ __forceinline__ int rank_of(double key, double worst, double gap) {
  const float distance = float((key - worst) / gap);
  return key == worst ? 0 : max(__float_as_int(fabsf(distance)) >> (31 - kRankBits), 1);
}

// The smallest rank that at least `quota` candidates reach, or the last rank.
__device__ __forceinline__ int last_rank_taken(const int (&ranks)[kOwnBuckets], int quota,
                                               Exchange<int>& counts) {
  int last = 0;
#pragma unroll 1
  for (int bit = kNoRank / 2; bit; bit /= 2) {
    int below = 0;
#pragma unroll
    for (int k = 0; k < kOwnBuckets; ++k) below += ranks[k] < last + bit;
    if (block_sum(below, counts) < quota) last += bit;
  }
  return last;
}

// Stamps up to `quota` candidates that have no stamp of this round, and lists them in `chosen`.
__device__ __forceinline__ int take_worst(const double* keys, const int* variables, int buckets,
                                          double worst, double gap, int quota, int* stamps,
                                          int round, int* chosen, Exchange<int>& counts) {
  int ranks[kOwnBuckets], own[kOwnBuckets];
#pragma unroll
  for (int k = 0; k < kOwnBuckets; ++k) {
    const int bucket = k * blockDim.x + threadIdx.x;
    own[k] = bucket < buckets ? variables[bucket] : -1;
    const bool available = own[k] >= 0 && stamps[own[k]] != round;
    ranks[k] = available ? rank_of(keys[bucket], worst, gap) : kNoRank;
  }
  const int last = last_rank_taken(ranks, quota, counts);
  // One prefix sum counts those ahead of the last rank in its low bits, and the ties in the rest.
  int both = 0;
#pragma unroll
  for (int k = 0; k < kOwnBuckets; ++k) both += ranks[k] < last ? 1 : (ranks[k] == last) << 16;
  const Count count = block_count(both, counts);
  int ahead = count.before & 0xffff, tied = (count.total & 0xffff) + (count.before >> 16);
#pragma unroll
  for (int k = 0; k < kOwnBuckets; ++k) {
    const int place = ranks[k] < last ? ahead++ : ranks[k] == last ? tied++ : quota;
    if (place < quota) chosen[place] = own[k], stamps[own[k]] = round;
  }
  __syncthreads();  // the next list reads the stamps
  return min((count.total & 0xffff) + (count.total >> 16), quota);
}

// Stamps and lists up to `quota` of the last working set: first those that `solve` marked as
// unsettled, then the others, each newest first.
__device__ __forceinline__ int keep_some(const int* previous, int n_previous, int quota,
                                         int* stamps, int round, int* kept, Exchange<int>& counts) {
  int n_kept = 0;
  for (int marked = 1; marked >= 0; --marked) {
    for (int first = 0; first < n_previous && n_kept < quota; first += blockDim.x) {
      const int slot = first + threadIdx.x, entry = previous[min(slot, n_previous - 1)];
      const bool wanted = slot < n_previous && (entry < 0) == marked;
      const Count count = block_count(wanted, counts);
      const int place = n_kept + count.before, variable = marked ? ~entry : entry;
      if (wanted && place < quota) kept[place] = variable, stamps[variable] = round;
      n_kept = min(n_kept + count.total, quota);
    }
  }
  __syncthreads();  // the candidates' stamps are read next, and `previous` is overwritten
  return n_kept;
}

// Finds each problem's gap, and stops the problem or gives it its next working set.
// Launch: a block for each problem, with a thread for every kOwnBuckets buckets.
// `stamps` has the shape of the variables and starts as zeros; `round` counts from 1.
extern "C" __global__ void __launch_bounds__(kChooseThreads, 1)
    choose(Variables all, ProblemState* problems, Candidates candidates, WorkingSets sets,
           int* stamps, Index round) {
  __shared__ int count_slots[2][32], kept[kMaxKept];
  __shared__ Least least_slots[2][32];
  __shared__ double worst[kLists];
  Exchange<int> counts{count_slots};
  Exchange<Least> leasts{least_slots};
  const Index p = blockIdx.x;
  const ProblemState problem = problems[p];
  if (problem.working == 0) return;

  const int lists = problem.per_sign ? 4 : 2, buckets = candidates.buckets;
  const double* keys = candidates.keys + p * candidates.lists * buckets;
  for (int list = 0; list < lists; ++list) {
    Least own{infinity<double>()};
    for (int b = threadIdx.x; b < buckets; b += blockDim.x) {
      own.key = fmin(own.key, keys[list * buckets + b]);
    }
    const double least = block_min(own, leasts).key;
    if (threadIdx.x == 0) worst[list] = least;
  }
  __syncthreads();
  double gap = -worst[1] - worst[0];
  if (problem.per_sign) gap = fmax(gap, -worst[3] - worst[2]);
  const bool running = gap > problem.tol && gap < infinity<double>() && !problem.stalled &&
                       problem.steps < problem.max_steps;

  int working = running ? problem.size : 0;
  if (running && sets.variables) {
    int* chosen = sets.variables + p * sets.capacity;
    stamps += problem.begin;
    const int n_kept = keep_some(chosen, round > 1 ? problem.working : 0, sets.capacity / 2, stamps,
                                 round, kept, counts);
    working = 0;
#pragma unroll 1
    for (int list = 0; list < lists; ++list) {
      const int quota = (sets.capacity - n_kept - working) / (lists - list);
      const int* variables = candidates.variables + (p * candidates.lists + list) * buckets;
      working += take_worst(keys + list * buckets, variables, buckets, worst[list], gap, quota,
                            stamps, round, chosen + working, counts);
    }
    for (int i = threadIdx.x; i < working + n_kept; i += blockDim.x) {
      if (i >= working) chosen[i] = kept[i - working];
      sets.rows[p * sets.capacity + i] = all.rows[problem.begin + chosen[i]];
    }
    working += n_kept;
  }
  if (threadIdx.x == 0) {
    ProblemState& out = problems[p];
    out.working = working, out.moved = 0, out.gap = gap;
    for (int group = 0; group < lists / 2; ++group) out.level[group] = worst[2 * group];
  }
}

}  // namespace gpusvm
