// More than float's precision from float instructions, for GPUs whose doubles are slow.
//
// Products are written `__fmul_rn`, which the compiler never fuses into the addition that follows.
#pragma once

#include "instructions.h"

namespace gpusvm {

// The unevaluated sum of two floats (Dekker, 1971). An operation errs by a few times 2^-48 of its
// larger operand. Overflow gives NaN.
struct alignas(8) Pair {
  float hi, lo;

  Pair() = default;
  constexpr __device__ Pair(float hi, float lo) : hi(hi), lo(lo) {}
  constexpr __device__ Pair(double x) : hi(float(x)), lo(float(x - float(x))) {}
  explicit __device__ operator double() const { return widen(hi) + widen(lo); }

  // With `lo` under half of a unit in the last place of `hi`.
  static __device__ __forceinline__ Pair tidy(float hi, float lo) {
    const float sum = hi + lo;
    return {sum, lo - (sum - hi)};
  }
  static __device__ __forceinline__ Pair untidy_product(Pair x, Pair y) {
    const float product = __fmul_rn(x.hi, y.hi);
    return {product, fmaf(x.lo, y.hi, fmaf(x.hi, y.lo, fmaf(x.hi, y.hi, -product)))};
  }

  friend __device__ __forceinline__ Pair operator+(Pair x, Pair y) {
    const float sum = x.hi + y.hi, from_y = sum - x.hi;
    return tidy(sum, (x.hi - (sum - from_y)) + (y.hi - from_y) + (x.lo + y.lo));
  }
  friend __device__ __forceinline__ Pair operator-(Pair x, Pair y) {
    return x + Pair(-y.hi, -y.lo);
  }
  friend __device__ __forceinline__ Pair operator*(Pair x, Pair y) {
    const Pair product = untidy_product(x, y);
    return tidy(product.hi, product.lo);
  }
  friend __device__ __forceinline__ Pair fma(Pair x, Pair y, Pair z) {
    return untidy_product(x, y) + z;
  }
  friend __device__ __forceinline__ Pair __shfl_xor_sync(unsigned lanes, Pair x, int distance) {
    return {::__shfl_xor_sync(lanes, x.hi, distance), ::__shfl_xor_sync(lanes, x.lo, distance)};
  }
};

template <typename T>
constexpr bool kIsPair = false;
template <>
constexpr bool kIsPair<Pair> = true;

// `fma` in six instructions, for a sum that stays between 2 and 4: there, the difference between
// the old `hi` and the new is exact. With `tidy` after every second term, each errs by at most
// 6 * 2^-48.
__device__ __forceinline__ Pair fma_near_three(Pair x, Pair y, Pair sum) {
  const float hi = fmaf(x.hi, y.hi, sum.hi), lost = fmaf(x.hi, y.hi, sum.hi - hi);
  return {hi, sum.lo + fmaf(x.lo, y.hi, fmaf(x.hi, y.lo, lost))};
}

// What the RBF formulas need.
struct PairMath {
  // Keeps a NaN in x.
  static __device__ __forceinline__ Pair min(Pair x, Pair y) { return x.hi > y.hi ? y : x; }

  // For x <= 0. The result is 0 for NaN, which stands for a distance that overflowed.
  static __device__ __forceinline__ Pair exp2(Pair x) {
    constexpr float kRounder = 12582912.f;  // 1.5 * 2^23
    constexpr Exp2Series kSeries;
    constexpr int kPairTerms = 7;  // the others are under 2^-22, so floats are enough
    const float rounded = x.hi + kRounder, fraction = x.hi - (rounded - kRounder);
    float hi = 0, lo = 0;
#pragma unroll
    for (int k = Exp2Series::kDegree; k >= kPairTerms; --k) {
      hi = fmaf(hi, fraction, float(kSeries.at[k]));
    }
#pragma unroll
    for (int k = kPairTerms - 1; k >= 0; --k) {
      const Pair term = kSeries.at[k];
      const float sum = fmaf(hi, fraction, term.hi);  // within a factor of two of the term
      lo = fmaf(lo, fraction, fmaf(hi, fraction, term.hi - sum) + term.lo), hi = sum;
    }
    const Pair result = Pair::tidy(hi, fmaf(__fmul_rn(x.lo, float(kSeries.at[1])), hi, lo));
    const float power = __int_as_float(unsigned(__float_as_int(rounded) + 127) << 23);
    return x.hi > -100 ? Pair(__fmul_rn(result.hi, power), __fmul_rn(result.lo, power)) : Pair(0);
  }
};

// A sum of products whose error does not grow with their number, in T or better.
template <typename T>
struct LongSum {
  T sum = 0;

  __device__ __forceinline__ void add(T x, T y) { sum = fma(x, y, sum); }
  __device__ __forceinline__ T total() const { return sum; }
};

// Kahan's summation. Overflow gives NaN.
template <>
struct LongSum<float> {
  float sum = 0, lost = 0;

  __device__ __forceinline__ void add(float x, float y) {
    const Pair next = Pair::tidy(sum, fmaf(x, y, lost));
    sum = next.hi, lost = next.lo;
  }
  __device__ __forceinline__ float total() const { return sum; }
};

// Runs of pairs, joined in double.
template <>
struct LongSum<Pair> {
  static constexpr unsigned kRun = 64;

  Pair run = 0;
  double earlier = 0;
  unsigned count = 0;

  __device__ __forceinline__ void add(Pair x, Pair y) {
    run = fma(x, y, run);
    if (++count % kRun == 0) join(), run = 0;
  }
  __device__ __forceinline__ Pair total() {
    if (count < kRun) return run;
    join();
    return earlier;
  }
  // Volatile, so that the compiler keeps these slow instructions behind their branch.
  __device__ __forceinline__ void join() {
    asm volatile("" : "+f"(run.hi), "+f"(run.lo));
    earlier += double(run);
  }
};

}  // namespace gpusvm
