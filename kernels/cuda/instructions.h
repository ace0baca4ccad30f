// Single instructions and warp-wide steps that the kernels share. Needs no CUDA header.
#pragma once

namespace gpusvm {

// What a Python int arrives as, and the type of every offset.
using Index = long long;

constexpr unsigned kAllLanes = 0xffffffffu;

template <typename T, int n>
struct alignas(sizeof(T) * n % 16 ? sizeof(T) * n : 16) Vector {
  T at[n];
};

template <typename T>
__device__ __forceinline__ T infinity() {
  return T(__int_as_float(0x7f800000));
}

// Taylor's series of 2^x, exact to rounding for |x| <= 1/2. From constant memory the terms are
// operands of the multiply-adds; as literals, each would take two more instructions.
struct Exp2Series {
  static constexpr int kDegree = 12;
  double at[kDegree + 1];

  constexpr __device__ Exp2Series() : at{1.0} {
    for (int k = 1; k <= kDegree; ++k) at[k] = at[k - 1] * 0.6931471805599453 / k;
  }
};
__constant__ Exp2Series kExp2Series;

struct DeviceMath {
  static __device__ __forceinline__ float exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
  // For x <= 0. Unlike the library's it has no branch, so a thread's calls interleave.
  static __device__ __forceinline__ double exp2(double x) {
    constexpr double kRounder = 6755399441055744.0;  // 1.5 * 2^52
    const double rounded = x + kRounder;
    const double fraction = x - (rounded - kRounder);
    double result = kExp2Series.at[Exp2Series::kDegree];
#pragma unroll
    for (int k = Exp2Series::kDegree - 1; k >= 0; --k)
      result = fma(result, fraction, kExp2Series.at[k]);
    const int high = __double2hiint(result) + int(unsigned(__double2loint(rounded)) << 20);
    // Zero below 2^-1020, through an opaque mask: the compiler would turn `?:` into a branch.
    int keep = unsigned(__double2hiint(x)) < 0xc08fe000u ? -1 : 0;
    asm("" : "+r"(keep));
    return __hiloint2double(high & keep, __double2loint(result) & keep);
  }
  static __device__ __forceinline__ float tanh(float x) { return ::tanhf(x); }
  static __device__ __noinline__ double tanh(double x) { return ::tanh(x); }
  template <typename T>
  static __device__ __forceinline__ T abs(T x) {
    return ::fabs(x);
  }
  // In double, a comparison is cheaper than the NaN-proof instruction.
  template <typename T>
  static __device__ __forceinline__ T max(T x, T y) {
    return sizeof(T) == 4 ? ::fmax(x, y) : x > y ? x : y;
  }
  template <typename T>
  static __device__ __forceinline__ T min(T x, T y) {
    return sizeof(T) == 4 ? ::fmin(x, y) : x < y ? x : y;
  }
};

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  unsigned address = __cvta_generic_to_shared(pointer);
  // Makes the value opaque, so that constants added to it later become immediate offsets.
  asm("" : "+r"(address));
  return address;
}

// Starts a copy from global to shared memory, of zeros unless `wanted`. `from` must be valid.
template <int bytes>
__device__ __forceinline__ void start_copy(unsigned to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const int size = wanted ? bytes : 0;
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(bytes),
                 "r"(size));
  }
#else
  using Words = Vector<int, bytes / 4>;
  *static_cast<Words*>(__cvta_shared_to_generic(to)) =
      wanted ? *static_cast<const Words*>(from) : Words{};
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `pending` of this thread's groups are in flight.
template <int pending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
#endif
}

// Four 8 x 8 matrices of halves; each lane names one row of 16 bytes.
__device__ __forceinline__ void load_matrices(unsigned (&to)[4], unsigned row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

__device__ __forceinline__ void load_transposed(unsigned (&to)[4], unsigned row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

// c += a b, for 16 rows, 8 columns and 16 features in half precision.
__device__ __forceinline__ void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                             unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// The same for 8 features in double precision.
__device__ __forceinline__ void multiply_add(double (&c)[4], const double (&a)[4], double b0,
                                             double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(i / 2 ? b1 : b0));
  }
#endif
}

// CuPy compiles with -ftz, under which a cast would turn a subnormal into zero.
__device__ __forceinline__ double widen(float x) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}

// -|x|. Without -ftz, which `-fabs(x)` would get, it folds into the instruction that reads it.
__device__ __forceinline__ float minus_magnitude(float x) {
  asm("abs.f32 %0, %0; neg.f32 %0, %0;" : "+f"(x));
  return x;
}

// The dtype is chosen at run time: memory-bound kernels lose nothing, and compile only once.
__device__ __forceinline__ double load(const void* array, bool is_double, Index i) {
  return is_double ? static_cast<const double*>(array)[i]
                   : widen(static_cast<const float*>(array)[i]);
}

__device__ __forceinline__ void store(void* array, bool is_double, Index i, double x) {
  if (is_double) {
    static_cast<double*>(array)[i] = x;
  } else {
    static_cast<float*>(array)[i] = float(x);
  }
}

__device__ __forceinline__ Index thread_number() {
  return Index(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ unsigned short to_half(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

__device__ __forceinline__ unsigned to_halves(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned halves;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(second), "f"(first));
  return halves;
#else
  return to_half(first) | unsigned(to_half(second)) << 16;
#endif
}

__device__ __forceinline__ float from_half(unsigned short half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

__device__ __forceinline__ int warp_min(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, x);
#else
  for (int offset = 16; offset; offset /= 2) x = min(x, __shfl_xor_sync(kAllLanes, x, offset));
  return x;
#endif
}

__device__ __forceinline__ int warp_sum(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, x);
#else
  for (int offset = 16; offset; offset /= 2) x += __shfl_xor_sync(kAllLanes, x, offset);
  return x;
#endif
}

// A mask of the lanes that hold the smallest value. Floating-point bits order as integers do once
// the magnitude of a negative value is flipped.
__device__ __forceinline__ unsigned lanes_of_min(float x) {
  const int bits = __float_as_int(x), key = bits ^ (bits >> 31 & 0x7fffffff);
  return __ballot_sync(kAllLanes, key == warp_min(key));
}

__device__ __forceinline__ unsigned lanes_of_min(double x) {
  const int flip = __double2hiint(x) >> 31, high = __double2hiint(x) ^ (flip & 0x7fffffff);
  const bool tied = high == warp_min(high);
  const int low = tied ? __double2loint(x) ^ flip ^ int(0x80000000) : 0x7fffffff;
  const bool least = low == warp_min(low);
  return __ballot_sync(kAllLanes, tied && least);
}

}  // namespace gpusvm
