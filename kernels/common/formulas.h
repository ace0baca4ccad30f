// Kernel formulas, read by both the host and the CUDA compiler.
//
// T is a scalar or a SIMD vector. Math supplies exp2, tanh, abs, max and min for it.
#pragma once

#ifdef __CUDACC__
#define GPUSVM_INLINE __device__ __forceinline__
#else
#define GPUSVM_INLINE inline __attribute__((always_inline))
#endif

namespace gpusvm {

// In the order of KERNEL_NAMES in gpusvm/backends/protocol.py.
enum KernelKind { kLinear, kPoly, kRbf, kSigmoid, kLaplacian, kChi2, kPrecomputed };

constexpr double kLog2e = 1.4426950408889634;

// One feature's share of the distance under an exponential kernel, by direct differences.
// Real is the type of T's lanes.
template <int kind, typename Math, typename T, typename Real = T>
GPUSVM_INLINE T distance_term(T x, T y) {
  const T difference = x - y;
  if constexpr (kind == kLaplacian) {
    return Math::abs(difference);
  } else if constexpr (kind == kChi2) {
    // Features are not negative, so a zero sum has a zero difference.
    constexpr Real kLeastNormal = Real(sizeof(Real) == 4 ? 1.2e-38 : 2.3e-308);
    return difference * (difference / Math::max(x + y, T(kLeastNormal)));
  } else {
    return difference * difference;
  }
}

// exp(-gamma * distance), given scale = -gamma * log2(e).
template <typename Math, typename T>
GPUSVM_INLINE T decay(T distance, T scale) {
  return Math::exp2(distance * scale);
}

// The expanded RBF, given twice_scale = 2 gamma log2(e) and offset = -gamma log2(e) (|x|^2 +
// |y|^2).
template <typename Math, typename T>
GPUSVM_INLINE T expanded_rbf(T dot, T twice_scale, T offset) {
  return Math::exp2(Math::min(dot * twice_scale + offset, T(0)));
}

template <typename T>
GPUSVM_INLINE T polynomial(T dot, T gamma, T coef0, int degree) {
  T base = dot * gamma + coef0, result(1);
  for (; degree > 0; degree >>= 1) {
    if (degree & 1) result = result * base;
    if (degree > 1) base = base * base;
  }
  return result;
}

template <typename Math, typename T>
GPUSVM_INLINE T sigmoid(T dot, T gamma, T coef0) {
  return Math::tanh(dot * gamma + coef0);
}

}  // namespace gpusvm
