// X W + b for a linear model's outputs, which take the lanes. BLAS would first pack all of X, which
// with so few columns costs more than the product, and would need X in W's precision.
#include "cpu/core/bindings.h"
#include "cpu/tiles/tile.h"

using namespace gpusvm;

namespace {

template <typename T>
void affine(const HeldMatrix& X, Array<const T, 2> weights, Array<const T, 1> intercept,
            Array<T, 2> out) {
  constexpr int W = kWidth<T>, L = kLanes<T>;
  const Index n = X.n_rows, d = X.n_features, k = intercept.size();
  require(!X.starts && Index(weights.size()) == d * k && Index(out.size()) == n * k,
          "expected dense rows, and weights and room for each output");
  const auto lines = Buffer<T>::zeros(round_up(k, W) * d);  // [panel][feature][lane]
  for (Index c = 0; c < k; c += W) {
    for (Index f = 0; f < d; ++f)
      std::copy_n(&weights(f, c), std::min<Index>(W, k - c), &lines[c * d + f * W]);
  }
  const Index height = std::clamp<Index>(2048 / d * 8, 8, kTileRows), step = 8 * height;
  const bool as_given = X.is_double == (sizeof(T) == 8);
  const auto some_rows = [&](Index task, int) {
    const Buffer<T> converted(as_given ? 0 : height * d);
    Tile<T> tile;
    for (Index top = task * step; top < std::min(n, (task + 1) * step); top += height) {
      const int count = int(std::min(height, n - top));
      const T *rows[kTileRows], *first = converted.data();
      if (as_given) {
        first = static_cast<const T*>(X.values) + top * d;
      } else {
        X.typed([&](auto* from) { std::copy_n(from + top * d, count * d, converted.data()); });
      }
      for (int r = 0; r < count; ++r) rows[r] = first + r * d;
      for (Index c = 0; c < k; c += W) {
        const Index width = std::min<Index>(W, k - c);
        linear_sums<T>(ceil_div(width, L))(&lines[c * d], 0, d, rows, count, tile.values[0]);
        for (int r = 0; r < count; ++r) {
          T* __restrict to = &out(top + r, c);
          for (Index i = 0; i < width; ++i) to[i] = tile.values[r][i] + intercept.data()[c + i];
        }
      }
    }
  };
  run_released([&](Job& job) {
    job.parallel_for(ceil_div(n, step), threads_for(double(n) * k, d), some_rows);
  });
}

}  // namespace

void bind_affine(nb::module_ module) {
  module.def("affine", affine<float>);
  module.def("affine", affine<double>);
}
