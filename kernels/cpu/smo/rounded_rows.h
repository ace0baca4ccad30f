// Dense RBF training rows, rounded to points of int16: `RoundedSource` in
// gpusvm/backends/smo_protocol.py.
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

  // For e, a centred row y less its point, writes e / farthest_moved to `out` and y.e to `along`.
  void rests(RowList ids, float* out, double* along) const {
    const Index d = store_.matrix.n_features, words = rows.n_features;
    store_.in_parts(ids.count, [&](Index begin, Index end) {
      std::vector<double> y(d);
      std::vector<std::int16_t> point(2 * words);
      for (Index i = begin; i < end; ++i) {
        store_.matrix.centred(ids[i], store_.centre(), y.data());
        std::memcpy(point.data(), rows.values + ids[i] * words, 4 * words);
        const double step = steps_[ids[i]], unit = 1 / farthest_moved;
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (Index f = 0; f < d; ++f) {
          const double e = y[f] - step * point[f];
          out[i * d + f] = float(e * unit), sum += e * y[f];
        }
        along[i] = sum;
      }
    });
  }

  ConvertedRows<float> rows{};
  double farthest_moved;  // a bound on every |e|

 private:
  const RowStore& store_;
  Buffer<float> steps_;
  Buffer<std::uint32_t> crosses_;
};

}  // namespace gpusvm
