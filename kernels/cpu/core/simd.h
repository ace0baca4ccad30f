// Vector types, the elementary functions the formulas need, and aligned storage.
#pragma once

#include <array>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <xsimd/xsimd.hpp>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/formulas.h"
#include "cpu/core/threads.h"

namespace gpusvm {

template <typename T>
using Vec = xsimd::batch<T>;
template <typename T>
constexpr int kLanes = int(Vec<T>::size);
template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <typename T>
GPUSVM_INLINE Vec<T> load(const T* from) {
  return Vec<T>::load_unaligned(from);
}

// The sum of x[i] * y[i].
inline double dot(const double* x, const double* y, Index count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

// Transposes a square of vectors by interleaving its halves, log2(lanes) times.
template <typename T>
GPUSVM_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  constexpr int L = kLanes<T>;
#pragma GCC unroll 4
  for (int pass = 1; pass < L; pass *= 2) {
    Vec<T> mixed[L];
#pragma GCC unroll 8
    for (int i = 0; i < L / 2; ++i) {
      mixed[2 * i] = xsimd::zip_lo(square[i], square[i + L / 2]);
      mixed[2 * i + 1] = xsimd::zip_hi(square[i], square[i + L / 2]);
    }
    std::copy_n(mixed, L, square);
  }
}

struct VectorMath {
  // Adding 1.5 * 2^mantissa leaves the nearest integer in the low bits.
  template <typename T>
  static constexpr T kRounder = T(3ll << (std::numeric_limits<T>::digits - 2));

  // x * 2^n, given n + kRounder.
  template <typename T>
  static GPUSVM_INLINE Vec<T> scaled(Vec<T> x, Vec<T> shifted) {
    using Bits = xsimd::as_integer_t<T>;
    const auto exponent = xsimd::bitwise_cast<Bits>(shifted)
                          << (std::numeric_limits<T>::digits - 1);
    return xsimd::bitwise_cast<T>(xsimd::bitwise_cast<Bits>(x) + exponent);
  }

  // 2^f on [-1/2, 1/2], exactly 1 at 0. Minimax fits, with relative errors of 1e-7 and 3e-16.
  static GPUSVM_INLINE Vec<float> near_zero(Vec<float> f) {
    Vec<float> sum(0.00132646474f);
#pragma GCC unroll 5
    for (float c : {0.00967151793f, 0.0555073401f, 0.24022242f, 0.693146977f, 1.0f})
      sum = xsimd::fma(sum, f, Vec<float>(c));
    return sum;
  }
  static GPUSVM_INLINE Vec<double> near_zero(Vec<double> f) {
    Vec<double> sum(7.038238920039058e-09);
#pragma GCC unroll 10
    for (double c : {1.0208327449078969e-07, 1.3215653240615592e-06, 1.5252659401126852e-05,
                     0.00015403529994966538, 0.0013333558225854384, 0.009618129107982574,
                     0.0555041086644814, 0.24022650695909104, 0.6931471805599492, 1.0})
      sum = xsimd::fma(sum, f, Vec<double>(c));
    return sum;
  }

  // For x <= 0. Results that would soon be subnormal, which many processors handle slowly, are 0.
  template <typename T>
  static GPUSVM_INLINE Vec<T> exp2(Vec<T> x) {
    const auto visible = x > Vec<T>(sizeof(T) == 4 ? -110 : -960);
#ifdef __AVX512DQ__
    if constexpr (sizeof(T) == 4) {
      const Vec<T> fraction = _mm512_reduce_ps(x, 0);
      return _mm512_maskz_scalef_ps(visible, near_zero(fraction), x - fraction);
    } else {
      // Sixteenths come from a table that fits two registers, which leaves a short Taylor series.
      alignas(64) static constexpr double kSixteenths[] = {1.0,
                                                           1.0442737824274138,
                                                           1.0905077326652577,
                                                           1.1387886347566916,
                                                           1.189207115002721,
                                                           1.241857812073484,
                                                           1.2968395546510096,
                                                           1.3542555469368927,
                                                           1.4142135623730951,
                                                           1.4768261459394993,
                                                           1.5422108254079407,
                                                           1.6104903319492543,
                                                           1.681792830507429,
                                                           1.7562521603732995,
                                                           1.8340080864093424,
                                                           1.9152065613971474};
      const Vec<T> fraction = _mm512_reduce_pd(x, 4 << 4), rounded = x - fraction;
      const __m512i entry = _mm512_castpd_si512(rounded + 0x1.8p48);
      const Vec<T> coarse = _mm512_permutex2var_pd(load(kSixteenths), entry, load(kSixteenths + 8));
      Vec<T> fine(0.0001540353039338161);
#pragma GCC unroll 6
      for (double c : {0.0013333558146428443, 0.009618129107628477, 0.05550410866482158,
                       0.24022650695910072, 0.6931471805599453, 1.0})
        fine = xsimd::fma(fine, fraction, Vec<T>(c));
      return _mm512_maskz_scalef_pd(visible, coarse * fine, rounded);
    }
#else
    const Vec<T> shifted = x + kRounder<T>;
    return xsimd::select(visible, scaled(near_zero(x - (shifted - kRounder<T>)), shifted),
                         Vec<T>(0));
#endif
  }

  // -e / (2 + e) for e = exp(-2 |x|) - 1, which a Taylor series keeps accurate near zero too.
  template <typename T>
  static GPUSVM_INLINE Vec<T> tanh(Vec<T> x) {
    using V = Vec<T>;
    const V exponent = xsimd::min(xsimd::abs(x), V(20)) * T(-2 * kLog2e);
    const V shifted = exponent + kRounder<T>, f = exponent - (shifted - kRounder<T>);
    constexpr auto kTerms = [] {
      std::array<T, sizeof(T) == 4 ? 7 : 13> terms{};
      double term = 1;
      for (int k = 0; k < int(terms.size()); ++k) terms[k] = T(term /= kLog2e * (k + 1));
      return terms;
    }();
    V sum(kTerms.back());
#pragma GCC unroll 12
    for (int k = int(kTerms.size()) - 2; k >= 0; --k) sum = xsimd::fma(sum, f, V(kTerms[k]));
    const V power = scaled(V(1), shifted), e = xsimd::fma(sum * f, power, power - T(1));
    return xsimd::copysign(e / (e + T(2)), x);
  }

  template <typename V>
  static GPUSVM_INLINE V abs(V x) {
    return xsimd::abs(x);
  }
  template <typename V>
  static GPUSVM_INLINE V max(V x, V y) {
    return xsimd::max(x, y);
  }
  template <typename V>
  static GPUSVM_INLINE V min(V x, V y) {
    return xsimd::min(x, y);
  }
};

// Python sees it as a MemoryError with this message.
struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(Index bytes) {
    std::snprintf(message, sizeof message,
                  "A buffer of %.1f MB does not fit in host memory. Use fewer rows or features, "
                  "float32 input or a smaller cache_size.",
                  bytes / 1e6);
  }
  const char* what() const noexcept override { return message; }
  char message[160];
};

// Uninitialised storage on a cache-line boundary. Pages cost nothing until they are touched.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count) { reserve(count); }

  // Growing discards the contents.
  T* reserve(Index count) { return count <= capacity_ ? data() : grow(count); }

  // Zeros, from pages that the system clears on first use.
  static GPUSVM_OUTLINE Buffer zeros(Index count) {
    Buffer buffer;
    buffer.values_.reset(static_cast<T*>(std::calloc(count + 1, sizeof(T))));
    if (!buffer.values_) throw OutOfMemory(count * Index(sizeof(T)));
    buffer.capacity_ = count;
    return buffer;
  }

  T* data() const { return values_.get(); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  GPUSVM_OUTLINE T* grow(Index count) {
    constexpr Index kHugePage = 2 << 20;
    const Index bytes = count * Index(sizeof(T)),
                alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
    values_.reset(), capacity_ = 0;
    // Windows has no aligned_alloc.
    char* const block = static_cast<char*>(std::malloc(round_up(bytes, alignment) + alignment));
    if (!block) throw OutOfMemory(bytes);
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(block) % alignment;
    values_ = {reinterpret_cast<T*>(block + skipped), Free{skipped}};
#ifdef __linux__
    if (alignment == kHugePage) madvise(data(), round_up(bytes, alignment), MADV_HUGEPAGE);
#endif
    capacity_ = count;
    return data();
  }

  struct Free {
    std::size_t skipped;  // bytes between the start of the block and the values
    void operator()(T* values) const { std::free(reinterpret_cast<char*>(values) - skipped); }
  };
  std::unique_ptr<T, Free> values_;
  Index capacity_ = 0;
};

}  // namespace gpusvm
