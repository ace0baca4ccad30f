// The instruction sets that this processor runs, narrowest first.
#pragma once

#include <string>
#include <vector>
#include <xsimd/config/xsimd_cpuid.hpp>

namespace gpusvm {

inline std::vector<std::string> simd_levels() {
  std::vector<std::string> levels{"baseline"};
  const auto has = xsimd::available_architectures();
  if (has.fma3_avx2) levels.push_back("avx2");
  if (has.avx512bw && has.avx512dq && has.avx512cd) levels.push_back("avx512");
  return levels;
}

}  // namespace gpusvm
