// Second-order SMO (Fan, Chen and Lin, 2005) on each problem's working set.
//
// Launch:    a block for each problem, with a thread for every kOwn variables.
// Layout:    gradients live in registers. A step reads two rows of the set's kernel matrix, whose
//            rows are `sets.capacity` entries apart, and passes three barriers.
// Precision: coefficients are double, and one thread moves them: on most GPUs a warp's double
//            instruction takes 16 cycles. Gradients are REAL and measured from the group's level;
//            they steer this round only, after which the true ones are updated from the changes.
#include "../common/pair_step.h"
#include "block.h"
#include "duals.h"

namespace gpusvm {

using Real = REAL;

constexpr int kOwn = 4, kMaxThreads = 512;

struct Riser {
  Real key, diagonal;  // the key is the gradient
  int slot;
};

struct Faller {
  Real key, slope, curvature;  // the key is the objective's change, up to a factor
  int slot;
};

// Only ranks candidates, so a fast division will do.
__device__ __forceinline__ float gain_of(float slope, float curvature) {
  return slope * __fdividef(slope, curvature);
}
__device__ __forceinline__ double gain_of(double slope, double curvature) {
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(curvature));
  return slope * (slope * inverse);
}

// Bit 0 says that a variable can rise, and bit 1 that it can fall. Its other bound is zero.
__device__ __forceinline__ unsigned freedom(double coef, double bound) {
  return (coef < bound || coef < 0) | (coef > bound || coef > 0) << 1;
}

// A step as the other threads see it.
struct alignas(16) Move {
  Real length;
  bool moved;
  unsigned char raised, lowered;  // their `freedom`
};

__device__ __forceinline__ Move move_pair(double* coefs, const double* bounds, int riser,
                                          const Faller& faller) {
  const double rising = coefs[riser], rising_bound = bounds[riser];
  const double falling = coefs[faller.slot], falling_bound = bounds[faller.slot];
  const Real newton =
      faller.slope / (faller.curvature > 0 ? faller.curvature : Real(kMinCurvature));
  const PairStep step = pair_step(newton, 1.0, rising, rising_bound > 0 ? rising_bound : 0.0,
                                  falling, falling_bound < 0 ? falling_bound : 0.0);
  const bool changes = step.raised != rising || step.lowered != falling;
  if (!(changes && step.length < infinity<double>())) return {};
  coefs[riser] = step.raised, coefs[faller.slot] = step.lowered;
  Move move{Real(step.length), true};
  move.raised = freedom(step.raised, rising_bound);
  move.lowered = freedom(step.lowered, falling_bound);
  return move;
}

// A thread's variables. Bit k of a mask speaks of variable k.
struct Own {
  Real gradient[kOwn], diagonal[kOwn];
  unsigned can_rise = 0, can_fall = 0, in_second_group = 0;

  __device__ __forceinline__ static int slot(int k) { return threadIdx.x * kOwn + k; }

  __device__ __forceinline__ void note(int at, unsigned ways) {
    if (at / kOwn != threadIdx.x) return;
    const unsigned bit = 1u << at % kOwn;
    can_rise = ways & 1 ? can_rise | bit : can_rise & ~bit;
    can_fall = ways & 2 ? can_fall | bit : can_fall & ~bit;
  }

  __device__ __forceinline__ Riser best_riser(unsigned allowed) const {
    Riser best{infinity<Real>(), 0, 0};
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      if ((can_rise & allowed) >> k & 1 && gradient[k] < best.key) {
        best = {gradient[k], diagonal[k], slot(k)};
      }
    }
    return best;
  }

  // Also reports whether any pair with the riser violates by more than `tol`.
  __device__ __forceinline__ Faller best_faller(unsigned allowed, const Riser& riser,
                                                const Vector<Real, kOwn>& row, Real tol,
                                                bool& violated) const {
    Faller best{infinity<Real>(), 0, 0, 0};
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      const Real slope = gradient[k] - riser.key;
      const Real curvature = (riser.diagonal - row.at[k]) + (diagonal[k] - row.at[k]);
      const Real key = -gain_of(slope, curvature > 0 ? curvature : Real(kMinCurvature));
      const bool eligible = (can_fall & allowed) >> k & 1 && slope > 0;
      violated |= eligible && slope > tol;
      if (eligible && key < best.key) best = {key, slope, curvature, slot(k)};
    }
    return best;
  }
};

// Ends a round once its gap is `share` of what it was, or after `round_steps` steps. Leaves the
// rows and changes of the coefficients that moved in `moved_rows` and `changes`, shaped as `sets`,
// and adds the changes' sizes to `travel`, shaped as the variables.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    solve(Variables all, ProblemState* problems, WorkingSets sets, const Real* __restrict__ grams,
          double share, Index round_steps, int* __restrict__ moved_rows, void* __restrict__ changes,
          Index changes_are_double, double* __restrict__ travel) {
  extern __shared__ double coefs[];  // then the bounds
  __shared__ Riser riser_slots[2][32];
  __shared__ Faller faller_slots[2][32];
  __shared__ int count_slots[2][32];
  __shared__ Move last_move;
  Exchange<Riser> risers{riser_slots};
  Exchange<Faller> fallers{faller_slots};
  Exchange<int> counts{count_slots};
  double* bounds = coefs + sets.capacity;

  const Index p = blockIdx.x;
  const ProblemState& problem = problems[p];
  const int size = problem.working, stride = sets.capacity;
  if (size == 0) return;
  const bool per_sign = problem.per_sign;
  const Real* gram = grams + p * stride * stride;
  const auto position = [&](int slot) {
    return problem.begin + (sets.variables ? sets.variables[p * stride + slot] : slot);
  };
  const auto row_of = [&](int slot) {
    const int first = Own::slot(0) < size ? Own::slot(0) : 0;
    return *reinterpret_cast<const Vector<Real, kOwn>*>(gram + slot * stride + first);
  };

  Own own;
#pragma unroll
  for (int k = 0; k < kOwn; ++k) {
    const int slot = Own::slot(k);
    own.gradient[k] = own.diagonal[k] = 0;
    if (slot >= size) continue;
    const Index at = position(slot);
    const int group = group_of(per_sign, all.lower[at]);
    coefs[slot] = all.coef[at], bounds[slot] = all.lower[at] + all.upper[at];
    own.gradient[k] = Real(all.gradient[at] - problem.level[group]);
    own.diagonal[k] = gram[slot * stride + slot];
    own.in_second_group |= group << k;
    own.note(slot, freedom(coefs[slot], bounds[slot]));
  }

  // A little under the problem's own, so that rounding here does not leave its gap just above.
  const Real tol = Real(fmax(0.9 * problem.tol, share * problem.gap));
  const int max_steps = int(min(round_steps, problem.max_steps - problem.steps));
  int steps = 0, idle_groups = 0;
  unsigned allowed = ~own.in_second_group;
  // The groups take turns, until none has a step to take.
  for (; steps < max_steps && idle_groups <= per_sign; allowed = per_sign ? ~allowed : allowed) {
    const Riser riser = block_min(own.best_riser(allowed), risers);
    const Vector<Real, kOwn> rising_row = row_of(riser.slot);
    bool violated = false;
    const Faller faller =
        block_min(own.best_faller(allowed, riser, rising_row, tol, violated), fallers, &violated);
    ++idle_groups;
    if (!violated || !(faller.slope > 0)) continue;

    const Vector<Real, kOwn> falling_row = row_of(faller.slot);
    if (threadIdx.x == 0) last_move = move_pair(coefs, bounds, riser.slot, faller);
    __syncthreads();
    const Move move = last_move;
    // Updating in either case keeps the row's load ahead of the step.
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      own.gradient[k] = fma(move.length, rising_row.at[k] - falling_row.at[k], own.gradient[k]);
    }
    if (!move.moved) continue;
    own.note(riser.slot, move.raised);
    own.note(faller.slot, move.lowered);
    ++steps, idle_groups = 0;
  }

  double change[kOwn];
  int n_moved = 0;
#pragma unroll
  for (int k = 0; k < kOwn; ++k) {
    const int slot = Own::slot(k);
    change[k] = slot < size ? coefs[slot] - all.coef[position(slot)] : 0.0;
    n_moved += change[k] != 0;
  }
  const Count count = block_count(n_moved, counts);
  Index place = p * stride + count.before;
#pragma unroll
  for (int k = 0; k < kOwn; ++k) {
    if (change[k] == 0) continue;
    const int slot = Own::slot(k);
    const Index at = position(slot);
    all.coef[at] = coefs[slot], travel[at] += fabs(change[k]);
    if (sets.variables && (own.can_rise & own.can_fall) >> k & 1)
      sets.variables[p * stride + slot] ^= -1;
    moved_rows[place] = all.rows[at];
    store(changes, changes_are_double, place++, change[k]);
  }
  if (threadIdx.x == 0) {
    ProblemState& out = problems[p];
    out.moved = count.total, out.steps += steps, out.stalled = count.total == 0;
  }
}

}  // namespace gpusvm
