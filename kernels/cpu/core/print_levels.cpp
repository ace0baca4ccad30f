// CMake runs this to learn which instruction set to build.
#include <cstdio>

#include "levels.h"

int main() {
  for (const auto& level : gpusvm::simd_levels()) std::puts(level.c_str());
}
