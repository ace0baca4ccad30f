// Dense RBF training rows, rounded to points of int16: `RoundedSource` in
// gpusvm/backends/protocol.py.
#pragma once

#include <cstring>

#include "cpu/tiles/points.h"

namespace gpusvm {

class RoundedRows {
 public:
  explicit RoundedRows(const RowStore& store) : store_(store) {
    const Index n = store.matrix.n_rows, d = store.matrix.n_features;
    const Index width = padded_features<std::int16_t>(d), words = width / 2;
    // A power of two, which brings the rows into `round_row`'s range and changes no other bit.
    const float scale = std::ldexp(1.0f, 12 - std::ilogb(std::sqrt(store.radius)));
    rows.kind = kRbf, rows.sparse = rows.direct = false, rows.narrow = true;
    rows.n_features = words, rows.cost = words + words / 8, rows.matrix = &store.matrix;
    rows.values = rows.storage.reserve(n * words), rows.norms.reserve(n);
    rows.steps = steps_.reserve(n), rows.crosses = crosses_.reserve(n);
    std::vector<float> moved(n);
    store.in_parts(n, [&](Index begin, Index end) {
      std::vector<float> row(width);
      std::vector<std::int16_t> point(width);
      for (Index i = begin; i < end; ++i) {
        const Rounding found =
            round_row(store.matrix, i, store.centre(), scale, row.data(), point.data());
        const PointTerms terms = terms_of(point.data(), width, found.step / scale);
        std::memcpy(&rows.storage[i * words], point.data(), 4 * words);
        steps_[i] = terms.step, crosses_[i] = terms.cross, rows.norms[i] = -2 * terms.offset;
        moved[i] = found.moved / scale;
      }
    });
    farthest_moved = *std::max_element(moved.begin(), moved.end());
  }

  // For e, the centred row y less its point, writes e / farthest_moved and returns y.e.
  double rest(Index row, std::vector<double>& y, std::vector<std::int16_t>& point,
              float* __restrict out) const {
    y.resize(store_.matrix.n_features), point.resize(2 * rows.n_features);
    store_.matrix.centred(row, store_.centre(), y.data());
    std::memcpy(point.data(), rows.values + row * rows.n_features, 4 * rows.n_features);
    const double step = steps_[row], unit = 1 / farthest_moved;
    const Index d = Index(y.size());
    double along = 0;
#pragma omp simd reduction(+ : along)
    for (Index f = 0; f < d; ++f) {
      const double e = y[f] - step * point[f];
      out[f] = float(e * unit), along += e * y[f];
    }
    return along;
  }

  ConvertedRows<float> rows{};
  double farthest_moved;  // a bound on every |e|

 private:
  const RowStore& store_;
  Buffer<float> steps_;
  Buffer<std::uint32_t> crosses_;
};

}  // namespace gpusvm
