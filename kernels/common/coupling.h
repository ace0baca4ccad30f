// Class probabilities from one row's pair values, read by both the host and the CUDA compiler.
// gpusvm/backends/generic/coupling.py states the method.
//
// V is a double, or a SIMD vector with a row in each lane. Math supplies exp, abs, max, min, and
// `where` and `any` for comparisons.
#pragma once

#include "common/formulas.h"

namespace gpusvm {

// value(pair) gives a pair's value, and `terms` holds the slopes and then the offsets. `room` is
// indexed like an array of k * (k + 2) V; on return, room[rank[c]] is class c's probability. A
// single pair need not `iterate`.
template <typename V, typename Math, typename Value, typename Room>
GPUSVM_INLINE void couple(long long k, const int* rank, const double* terms, double limit,
                          bool iterate, Value&& value, Room room) {
  const Room p = room, Qp = room + k, Q = room + 2 * k;
  for (long long t = 0; t < k; ++t) p[t] = V(1.0 / k), Q[t * k + t] = V(0.0);
  for (long long i = 0, pair = 0; i < k; ++i) {
    for (long long j = i + 1; j < k; ++j, ++pair) {
      const V exponent = value(pair) * terms[pair] + terms[k * (k - 1) / 2 + pair];
      const V odds = Math::exp(Math::max(Math::min(exponent, V(limit)), V(-limit)));
      const V first = 1.0 / (1.0 + odds), second = odds * first;
      const long long a = rank[i], b = rank[j];
      if (!iterate) return void((p[a] = first, p[b] = second));
      Q[a * k + a] += second * second, Q[b * k + b] += first * first;
      Q[a * k + b] = Q[b * k + a] = -first * second;
    }
  }
  for (long long t = 0; t < k; ++t) {
    V sum(0.0);
    for (long long j = 0; j < k; ++j) sum += Q[t * k + j];
    Qp[t] = sum / double(k);
  }

  for (long long sweep = 0; sweep < 100 || sweep < k; ++sweep) {
    V pQp(0.0), worst(0.0), total(1.0);
    for (long long t = 0; t < k; ++t) pQp += p[t] * Qp[t];
    for (long long t = 0; t < k; ++t) worst = Math::max(worst, Math::abs(Qp[t] - pQp));
    const auto running = worst >= 0.005 / k;
    if (!Math::any(running)) return;
    for (long long t = 0; t < k; ++t) {
      const V before = Qp[t];
      const V step = Math::where(running, (pQp / total - before) / Q[t * k + t], V(0.0));
      for (long long j = 0; j < k; ++j) Qp[j] += step * Q[t * k + j];
      pQp += step * (before + Qp[t]), total += step, p[t] += step;
    }
    for (long long t = 0; t < k; ++t) p[t] /= total, Qp[t] /= total;
  }
}

}  // namespace gpusvm
