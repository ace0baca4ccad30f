// Rows rounded to points of int16 or float32, and the dot products of such points in registers.
//
// Points are centred, and scaled so that -|x - y|^2 / 2 is the RBF kernel's base-2 exponent in
// units of 2^-23. An int16 point has a step of its own, as fine as keeps products within int32.
#pragma once

#include "cpu/tiles/tile.h"

namespace gpusvm {

constexpr int kPointRows = kRegisterRows == 8 ? 6 : 3;  // stored points in one block of registers
constexpr float kOctave = 1 << 23;
// Half the largest squared norm, at which gamma |x|^2 is 1,000.
constexpr float kFarthest = 1000 * kLog2e * kOctave;

// Products go by words of 32 bits: a float, or two integers.
template <typename Point>
using Word = std::conditional_t<std::is_integral_v<Point>, std::uint32_t, float>;

// The features in a stored point. Integers are taken four at a time.
template <typename Point>
constexpr Index padded_features(Index n_features) {
  return round_up(n_features, std::is_integral_v<Point> ? 4 : 1);
}

struct Rounding {
  float step;   // the point is this times its stored values
  float moved;  // its distance from the row; infinite, with a point of zeros, if that is too far
};

// Rounds one row into `out`. `z` has room for a row.
template <typename Point>
Rounding round_row(const BorrowedMatrix& matrix, Index row, const double* centre, float scale,
                   float* __restrict z, Point* __restrict out) {
  const Index d = matrix.n_features;
  matrix.centred(row, centre, z);
  float squares = 0;
  std::int32_t largest_bits = 0;
#pragma omp simd reduction(+ : squares) reduction(max : largest_bits) simdlen(4 * kLanes<float>)
  for (Index f = 0; f < d; ++f) {
    z[f] *= scale, squares += z[f] * z[f];
    largest_bits = std::max(largest_bits, xsimd::bit_cast<std::int32_t>(z[f]) & 0x7fffffff);
  }
  if (!(squares < 2 * kFarthest)) {
    std::fill_n(out, padded_features<Point>(d), Point(0));
    return {1, kInfinity<float>};
  }
  const float norm = std::sqrt(squares) * (1 + (d + 4) * 0x1p-24f) + 1e-6f;
  const float so_far = 4 * 0x1p-24f * norm;  // the centring, the scale, its product and the step's
  if constexpr (!std::is_integral_v<Point>) {
    std::copy_n(z, d, out);
    return {1, so_far};
  } else {
    // Norms stay under 2^15.5 after rounding, and the sum of two values within int16.
    const float step = std::max(norm / (46339 - std::sqrt(float(d)) / 2),
                                xsimd::bit_cast<float>(largest_bits) / 16383);
    const float inverse = 1 / step;
    float rests = 0;
#pragma omp simd reduction(+ : rests) simdlen(4 * kLanes<float>)
    for (Index f = 0; f < d; ++f) {
      const float steps = z[f] * inverse;
      const std::int32_t whole = std::int32_t(steps + std::copysign(0.5f, steps));
      out[f] = Point(whole), rests += (steps - float(whole)) * (steps - float(whole));
    }
    std::fill(out + d, out + padded_features<Point>(d), Point(0));
    return {step, std::sqrt(rests) * (1 + (d + 4) * 0x1p-24f) * step + 1.5f * so_far};
  }
}

// What a point brings to every exponent.
struct PointTerms {
  float step, offset;   // the offset is minus half the squared norm
  std::uint32_t cross;  // see `add_quads`
};

inline PointTerms terms_of(const float* point, Index count, float) {
  return {1, float(-0.5 * norm_of(point, count, kRbf)), 0};
}

// sums[r][v] += the products of stored point r with a panel's lanes, over `count` words. The stored
// points' words alternate.
template <bool>
GPUSVM_INLINE void add_products(const float* lines, const float* points, Index count,
                                Vec<float> (&sums)[kPointRows][kVectors]) {
  do {
    Vec<float> lanes[kVectors];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) lanes[v] = load(lines + v * kLanes<float>);
#pragma GCC unroll 6
    for (int r = 0; r < kPointRows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = xsimd::fma(lanes[v], Vec<float>(points[r]), sums[r][v]);
    }
    lines += kWidth<float>, points += kPointRows;
  } while (--count);
}

#ifdef __SSE2__
template <bool mixed>
GPUSVM_INLINE void add_products(const std::uint32_t* lines, const std::uint32_t* points,
                                Index count, Words (&sums)[kPointRows][kVectors]) {
  constexpr int W = kWidth<float>, L = kLanes<float>;
  do {
#pragma GCC unroll 6
    for (int r = 0; r < kPointRows; ++r) {
      const Words y0(points[r]), y1(points[kPointRows + r]);
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = add_quads(takes_identity(mixed, v), sums[r][v], load(lines + v * L),
                               load(lines + W + v * L), y0, y1);
      }
    }
    lines += 2 * W, points += 2 * kPointRows;
  } while (count -= 2);
}
#endif

inline PointTerms terms_of(const std::int16_t* point, Index count, float step) {
  std::int32_t squares = 0, cross = 0;
  for (Index f = 0; f < count; ++f) squares += point[f] * point[f];
  for (Index f = 0; f < count; f += 4)
    cross -= point[f] * point[f + 2] + point[f + 1] * point[f + 3];
  return {step, float(-0.5 * squares * step * step), std::uint32_t(cross)};
}

}  // namespace gpusvm
