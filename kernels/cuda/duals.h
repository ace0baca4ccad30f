// The state of a batch of dual problems. backends/cuda/rounds.py builds these structs.
#pragma once

#include "instructions.h"

namespace gpusvm {

// The arrays of `Duals` in backends/smo_protocol.py. They may hold problems that take no part.
struct Variables {
  const int* rows;
  const double *lower, *upper;
  double *coef, *gradient;
};

struct ProblemState {
  Index begin;  // of its variables
  Index size, per_sign, max_steps;
  double gamma, tol;
  Index working;  // variables in the working set; 0 once the problem has stopped
  Index moved;    // coefficients whose change the gradient does not yet reflect
  Index steps, stalled;
  double gap;
  double level[2];  // for each sign, a gradient near those that matter
};

// Arrays of shape (problems, capacity).
struct WorkingSets {
  // Null if every problem is its own working set. After a round, a variable that moved and is
  // still free is marked as unsettled by the complement of its number.
  int* variables;
  int* rows;
  Index capacity;
};

// Variables trade only within their group: one per sign if each sign's sum is fixed.
__device__ __forceinline__ int group_of(bool per_sign, double lower) {
  return per_sign && lower < 0;
}

}  // namespace gpusvm
