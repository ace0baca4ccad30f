// Python bindings for the pass over rounded points. gpusvm/backends/cpu/rounded.py is the caller.
#include "cpu/tiles/rounded.h"

#include <nanobind/stl/vector.h>

#include <numeric>

#include "cpu/core/bindings.h"

using namespace gpusvm;

namespace {

template <typename Point>
void bind_points(nb::module_& module, const char* name) {
  using Self = RoundedExpansion<Point>;
  using Centre = Array<const double, 1>;
  nb::class_<Self> type(module, name);

  // `roundings` takes each row's step, and how far it moved.
  type.def_static("round", [](const HeldMatrix& rows, Centre centre, float scale,
                              Array<Point, 2> points, Array<float, 2> roundings) {
    const Index n = rows.n_rows, width = padded_features<Point>(rows.n_features);
    require(Index(centre.size()) == rows.n_features && Index(points.size()) == n * width &&
                Index(roundings.size()) == 2 * n,
            "expected room for a point of each row");
    in_parts(n, width, [&](Index begin, Index end) {
      std::vector<float> row(width);
      for (Index i = begin; i < end; ++i) {
        const Rounding found = round_row(rows, i, centre.data(), scale, row.data(), &points(i, 0));
        roundings(i, 0) = found.step, roundings(i, 1) = found.moved;
      }
    });
  });

  type.def("__init__", [](Self* self, Array<const Point, 2> points, Array<const float, 1> steps,
                          Centre centre, float scale, Array<const double, 2> V,
                          std::vector<Index> segments) {
    const Index n = steps.size();
    require(segments.size() > 1 && segments[0] == 0 && segments.back() == n &&
                std::is_sorted(segments.begin(), segments.end()) && Index(V.shape(0)) == n &&
                Index(points.size()) == n * padded_features<Point>(centre.size()),
            "segments, weights and steps must cover the points");
    require(std::is_integral_v<Point> || centre.size() <= 64, "too wide for float32 points");
    new (self) Self(points.data(), steps.data(), {centre.data(), centre.data() + centre.size()},
                    scale, V.data(), V.shape(1), segments);
  });

  type.def_ro("n_segments", &Self::n_segments).def_ro("n_columns", &Self::n_columns);
  type.def_static("evaluate", [](std::vector<const Self*> parts, const HeldMatrix& queries,
                                 Array<const std::int32_t, 1> order, std::vector<Index> counts,
                                 Array<float, 2> sums, Array<float, 2> squares,
                                 Array<float, 1> norms, Array<float, 1> moved) {
    const std::size_t n = queries.n_rows;
    require(!parts.empty() && counts.size() == parts.size() && order.size() == n &&
                std::accumulate(counts.begin(), counts.end(), Index(0)) == Index(n),
            "expected a part for each row");
    for (const Self* part : parts) {
      require(queries.n_features == Index(part->centre.size()),
              "the matrices differ in their features");
      require(squares.size() == n * part->n_segments && norms.size() == n && moved.size() == n &&
                  sums.size() == squares.size() * part->n_columns,
              "wrong output shape");
    }
    run_released([&](Job& job) {
      Self::evaluate(job, parts, queries, order.data(), counts,
                     {sums.data(), squares.data(), norms.data(), moved.data()});
    });
  });
}

}  // namespace

void bind_rounded(nb::module_ module) {
  bind_points<float>(module, "Float32");
#ifdef __SSE2__
  if (has_integer_points()) bind_points<std::int16_t>(module, "Int16");
#endif
}
