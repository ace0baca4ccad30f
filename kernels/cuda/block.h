// Reductions and prefix sums over one block, of at most 32 whole warps.
#pragma once

#include "instructions.h"

namespace gpusvm {

// Shared memory for one kind of exchange. Its two halves are used in turn, so each exchange
// needs one barrier: nobody can write a half again before everyone has passed the next barrier.
template <typename T>
struct Exchange {
  T (*halves)[32];
  int turn = 0;

  __device__ __forceinline__ T* next() { return halves[turn ^= 1]; }
};

struct Count {
  int before, total;  // in the threads below this one, and in all
};

__device__ __forceinline__ int block_sum(int x, Exchange<int>& exchange) {
  int* slots = exchange.next();
  const int lane = threadIdx.x % 32, sum = warp_sum(x);
  if (lane == 0) slots[threadIdx.x / 32] = sum;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? slots[lane] : 0);
}

__device__ __forceinline__ Count block_count(int x, Exchange<int>& exchange) {
  int* slots = exchange.next();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int through = x;
  for (int offset = 1; offset < 32; offset *= 2) {
    const int below = __shfl_up_sync(kAllLanes, through, offset);
    if (lane >= offset) through += below;
  }
  if (lane == 31) slots[warp] = through;
  __syncthreads();
  const int of_warp = lane < blockDim.x / 32 ? slots[lane] : 0;
  return {through - x + warp_sum(lane < warp ? of_warp : 0), warp_sum(of_warp)};
}

// The entry with the smallest `key`; of equals, that of the last thread. Keys are never NaN.
// If `any` is given, it becomes the OR of all threads' flags, at no extra barrier.
template <typename Entry>
__device__ __forceinline__ Entry block_min(const Entry& own, Exchange<Entry>& exchange,
                                           bool* any = nullptr) {
  Entry* slots = exchange.next();
  const int lane = threadIdx.x % 32;
  if (lanes_of_min(own.key) >> lane == 1) slots[threadIdx.x / 32] = own;
  if (any) {
    *any = __syncthreads_or(*any);
  } else {
    __syncthreads();
  }
  const int last = blockDim.x / 32 - 1;
  return slots[min(31 - __clz(lanes_of_min(slots[min(lane, last)].key)), last)];
}

}  // namespace gpusvm
