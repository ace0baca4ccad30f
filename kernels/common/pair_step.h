// The step of SMO: raise one coefficient and lower another by the same amount.
#pragma once

#include "formulas.h"

namespace gpusvm {

// Stands in for the curvature of a pair along which the objective is flat or concave.
constexpr double kMinCurvature = 1e-12;

struct PairStep {
  double length, raised, lowered;  // the amount moved, and the two new values
};

// `slope` is the lowered variable's gradient less the raised one's, and `curvature` is
// K_ii + K_jj - 2 K_ij. A variable that reaches its bound gets the bound's exact value.
GPUSVM_INLINE PairStep pair_step(double slope, double curvature, double raised, double upper,
                                 double lowered, double lower) {
  const double headroom = upper - raised, legroom = lowered - lower;
  const double room = headroom < legroom ? headroom : legroom;
  const double newton = slope / (curvature > 0 ? curvature : kMinCurvature);
  const double length = newton < room ? newton : room;
  return {length, length >= headroom ? upper : raised + length,
          length >= legroom ? lower : lowered - length};
}

}  // namespace gpusvm
