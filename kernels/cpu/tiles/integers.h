// Exact dot products of int16 values, which go in pairs to a word of 32 bits.
#pragma once

#include "cpu/core/simd.h"

namespace gpusvm {

using Words = Vec<std::uint32_t>;
constexpr bool kVnni = kLanes<float> == 16;

// Whether a panel's vector v goes by the identity of `add_quads`; the sums are the same either way.
// Without VNNI all do. With it, that pays only on ports that can add but not multiply: a `mixed`
// panel keeps all four of AMD's busy, and is 1.3 times as fast. Intel's two can do both.
constexpr bool takes_identity(bool mixed, int v) { return !kVnni || (mixed && v < 2); }

#ifdef __AVX512F__
inline const bool kMixesPanels = [] {
  unsigned leaf = 0, vendor;
  asm("cpuid" : "+a"(leaf), "=b"(vendor) : : "ecx", "edx");
  return vendor == 0x68747541;  // the first four letters of "AuthenticAMD"
}();
#else
constexpr bool kMixesPanels = false;
#endif

// NEON multiplies integers no faster than floats, so only x86 has points of int16.
#ifdef __SSE2__
// Under AVX-512 they are faster only with VNNI, and are not offered without it.
inline bool has_integer_points() {
  return !kVnni || xsimd::available_architectures().avx512vnni_bw;
}

// sum + the dot product of each lane's two pairs of int16, modulo 2^32. As intrinsics, GCC 12 would
// copy every sum between registers in each step.
GPUSVM_INLINE Words add_pairs(Words sum, Words x, Words y) {
  auto total = sum.data, product = x.data;
#ifdef __AVX2__
  if constexpr (kVnni) {
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(x.data), "v"(y.data));
  } else {
    asm("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(total), "+v"(product) : "v"(y.data));
  }
#else
  total = _mm_add_epi32(total, _mm_madd_epi16(product, y));
#endif
  return total;
}

GPUSVM_INLINE Words add_halves(Words x, Words y) {
  using xsimd::bitwise_cast;
  return bitwise_cast<std::uint32_t>(bitwise_cast<std::int16_t>(x) + bitwise_cast<std::int16_t>(y));
}

// The same for two words of each side. Winograd's identity (1968) trades half of the
// multiplications for additions: x0 y0 + x1 y1 = (x0 + y1) (x1 + y0) - x0 x1 - y0 y1. The caller
// then adds the last two terms, which are each point's `cross`.
GPUSVM_INLINE Words add_quads(bool by_identity, Words sum, Words x0, Words x1, Words y0, Words y1) {
  return by_identity ? add_pairs(sum, add_halves(x0, y1), add_halves(x1, y0))
                     : add_pairs(add_pairs(sum, x0, y0), x1, y1);
}
#else
inline bool has_integer_points() { return false; }
#endif

}  // namespace gpusvm
