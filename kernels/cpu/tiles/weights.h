// The weights V of an expansion, and their sums over tiles of kernel values.
#pragma once

#include "cpu/tiles/tile.h"

namespace gpusvm {

// V, cut into tiles that do not straddle segments, each stored column by column. One-vs-one
// coefficients are mostly zero, and then only the others are kept, with their places in the tile.
template <typename T>
struct TiledWeights {
  struct Piece {
    RowList rows;
    Index segment;
  };
  std::vector<Piece> pieces;
  std::vector<std::size_t> segment_ends;  // among the pieces
  Index n_columns;
  bool sparse;
  std::vector<T> values;
  std::vector<std::uint8_t> places;
  std::vector<Index> starts{0};  // of each piece's each column

  TiledWeights() = default;
  TiledWeights(const double* V, Index n_columns, const std::vector<Index>& segments,
               Index height = kTileRows)
      : n_columns(n_columns) {
    const Index total = segments.back() * n_columns;
    const Index used = std::count_if(V, V + total, [](double value) { return value != 0; });
    sparse = n_columns == 1 || 2 * used < total;
    values.reserve(sparse ? used : total);
    for (std::size_t s = 0; s + 1 < segments.size(); ++s) {
      const RowList segment{nullptr, segments[s], segments[s + 1] - segments[s]};
      for (Index first = 0; first < segment.count; first += height) {
        const RowList rows = segment.part(first, height);
        pieces.push_back({rows, Index(s)});
        for (Index c = 0; c < n_columns; ++c) {
          for (Index r = 0; r < rows.count; ++r) {
            const double value = V[rows[r] * n_columns + c];
            if (sparse && value == 0) continue;
            values.push_back(T(value));
            if (sparse) places.push_back(std::uint8_t(r));
          }
          starts.push_back(Index(values.size()));
        }
      }
      segment_ends.push_back(pieces.size());
    }
  }

  // totals[column][lane] += the weighted sum of piece k's kernel values.
  void add_piece(Index k, const Tile<T>& tile, Tile<T>& spare, double* totals) const {
    constexpr int W = kWidth<T>;
    const Index* at = &starts[k * n_columns];
    for (Index c = 0; sparse && c < n_columns; ++c) {
      const std::uint8_t* rows = places.data() + at[c];
      const auto line = [&](Index r) { return tile.values[rows[r]]; };
      const Index count = at[c + 1] - at[c];
      const auto each_line = [&](Index r) { return tile.values[r]; };
      if (count == pieces[k].rows.count) {
        add_weighted(values.data() + at[c], count, each_line, totals + c * W);
      } else if (count) {
        add_weighted(values.data() + at[c], count, line, totals + c * W);
      }
    }
    for (Index c = 0; !sparse && c < n_columns; c += kTileRows) {
      const int count = int(std::min<Index>(kTileRows, n_columns - c));
      const T* columns[kTileRows];
      for (int i = 0; i < count; ++i) columns[i] = values.data() + at[c + i];
      dense_sums<kLinear>(tile.values[0], 0, pieces[k].rows.count, columns, count, spare.values[0]);
      add_lanes(spare.values[0], count * W, totals + c * W);
    }
  }
};

// Turns totals[column][lane] into the rows `ids` of a table whose rows lie `stride` apart.
template <int W, typename Out>
void write_lanes(const double* totals, Index n_columns, RowList ids, Index stride, Out* out) {
  for (Index lane = 0; lane < ids.count; ++lane) {
    Out* row = out + ids[lane] * stride;
    for (Index c = 0; c < n_columns; ++c) row[c] = Out(totals[c * W + lane]);
  }
}

}  // namespace gpusvm
