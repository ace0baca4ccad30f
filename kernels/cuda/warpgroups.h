// Hopper's asynchronous matrix instructions, which a warpgroup of four warps issues together, and
// the barriers by which copy warps feed them.
//
// Each warp gives 16 rows from its registers and gets their sums back, both laid out as for
// `multiply_add`. The columns stay in shared memory, where the tensor cores read them directly.
#pragma once

#include "instructions.h"
#include "layout.h"

namespace gpusvm {

constexpr int kGroupWarps = 4, kGroupColumns = 64, kGroupFragments = kGroupColumns / 8;

// The matrix descriptor for 16 features, from `unit` on, of columns aligned to 1024 bytes. It holds
// the address, the bytes between runs of eight columns, and the 128-byte swizzle of layout.h.
__device__ __forceinline__ unsigned long long describe_columns(unsigned address, int unit) {
  constexpr unsigned long long kLayout = 1ull << 16 | (kEightRows / 16ull) << 32 | 1ull << 62;
  return kLayout | (address % (1 << 18) / 16 + unit);
}

// The shuffle tells the assembler that all lanes agree, so it keeps descriptors in uniform
// registers.
__device__ __forceinline__ unsigned group_address(const char* columns) {
  const unsigned address = shared_address(columns);
  return COPY_WARPS || FUSED_EXPONENT ? __shfl_sync(kAllLanes, address, 0) : address;
}

// Lets the tensor cores see this thread's finished copies, once the block has passed a barrier.
__device__ __forceinline__ void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void open_batch() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void close_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts c = a b, or with `add` c += a b, for 64 rows, 64 columns and 16 features.
__device__ __forceinline__ void start_product(float (&c)[kGroupFragments][4],
                                              const unsigned (&a)[4], unsigned long long columns,
                                              bool add) {
#define GPUSVM_FRAGMENT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19,"
      " %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      "{%32, %33, %34, %35}, %36, add, 1, 1, 0; }"
      : GPUSVM_FRAGMENT(0), GPUSVM_FRAGMENT(1), GPUSVM_FRAGMENT(2), GPUSVM_FRAGMENT(3),
        GPUSVM_FRAGMENT(4), GPUSVM_FRAGMENT(5), GPUSVM_FRAGMENT(6), GPUSVM_FRAGMENT(7)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(columns), "r"(int(add)));
#undef GPUSVM_FRAGMENT
}

// Waits until at most `pending` batches are in flight. `c` holds the sums of one that is not.
template <int pending>
__device__ __forceinline__ void wait_for_batches(float (&c)[kGroupFragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
#pragma unroll
  for (int i = 0; i < 4 * kGroupFragments; ++i) asm volatile("" : "+f"(c[i / 4][i % 4]));
}

// An mbarrier: a count of arrivals that starts a new phase whenever it is complete.
struct Barrier {
  unsigned long long state;

  __device__ __forceinline__ void expect(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Phases count from 0, and phase -1 has always ended.
  __device__ __forceinline__ void wait_for_end_of(int phase) {
    for (int ended = 0; !ended;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    }
  }
  __device__ __forceinline__ unsigned address() { return __cvta_generic_to_shared(this); }
};

}  // namespace gpusvm
