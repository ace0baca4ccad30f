// The RBF expansion between rounded points, for labels: `RoundedExpansion` in
// gpusvm/backends/protocol.py.
#pragma once

#include <cstring>

#include "cpu/tiles/points.h"
#include "cpu/tiles/weights.h"
#include "cpu/tiles/workspace.h"

namespace gpusvm {

// Twice 2^(t / kOctave), within 3.1e-6, for an integer t from -40 octaves up. Its bits already hold
// the result's exponent and a fraction f; a minimax fit of 1 + 2^f - f mends the mantissa.
GPUSVM_INLINE Vec<float> rough_exp2(Vec<std::int32_t> t) {
  using xsimd::bitwise_cast;
  const Vec<float> mantissa = bitwise_cast<float>((t & 0x7fffff) | 0x3f800000);
  Vec<float> sum(0.0135341679f);
#pragma GCC unroll 4
  for (float c : {-0.0021252109f, 0.166613382f, -0.687983968f, 2.50996422f})
    sum = xsimd::fma(sum, mantissa, Vec<float>(c));
  return bitwise_cast<float>(t + bitwise_cast<std::int32_t>(sum));
}

struct RoundedSums {
  float *sums, *squares, *norms, *moved;
};

template <typename Point>
class RoundedExpansion {
 public:
  // `points` and `steps` are from `round_row`. Neighbours should have weights of like size.
  RoundedExpansion(const Point* points, const float* steps, std::vector<double> centre, float scale,
                   const double* V, Index n_columns, const std::vector<Index>& segments)
      : centre(std::move(centre)),
        n_columns(n_columns),
        n_segments(Index(segments.size()) - 1),
        scale_(scale),
        width_(padded_features<Point>(Index(this->centre.size()))),
        depth_(width_ * sizeof(Point) / 4),
        stretch_(round_up(ceil_div(depth_, ceil_div(depth_, kStretch)), kIntegers ? 2 : 1)),
        weights_(V, n_columns, segments, kPieceRows) {
    Index n_points = 0;
    for (const auto& piece : weights_.pieces) n_points += round_up(piece.rows.count, R);
    words_.reserve(n_points * depth_), terms_.reserve(n_points);
    for (const auto& [rows, segment] : weights_.pieces) {
      double largest = 0;
      for (Index i = rows.first * n_columns; i < (rows.first + rows.count) * n_columns; ++i)
        largest = std::max(largest, std::abs(V[i]));
      pieces_.push_back({Index(terms_.size()), float(largest)});
      for (Index i = 0; i < round_up(rows.count, R); ++i) {  // copies fill the last block
        const Index row = rows[std::min(i, rows.count - 1)];
        terms_.push_back(terms_of(points + row * width_, width_, steps[row]));
        for (Index begin = 0; begin < depth_; begin += stretch_) {
          const Index count = std::min(stretch_, depth_ - begin);
          put_words(points + row * width_, begin, count,
                    stored_words(pieces_.size() - 1, begin) + i / R * R * count + i % R);
        }
      }
    }
  }

  // Each of the `parts`, which have one shape, takes its count of the rows that `order` lists.
  static void evaluate(Job& job, const std::vector<const RoundedExpansion*>& parts,
                       const BorrowedMatrix& queries, const std::int32_t* order,
                       const std::vector<Index>& counts, RoundedSums out) {
    double entries = 0;
    for (std::size_t p = 0; p < parts.size(); ++p) entries += counts[p] * parts[p]->terms_.size();
    const int threads = threads_for(entries, parts[0]->depth_);
    const Index step = W * std::clamp<Index>(queries.n_rows / (W * 4 * threads), 1, kGroup);
    std::vector<std::pair<const RoundedExpansion*, RowList>> tasks;
    for (Index p = 0, first = 0; p < Index(parts.size()); first += counts[p++]) {
      for (Index i = 0; i < counts[p]; i += step)
        tasks.emplace_back(parts[p], RowList{order, first, counts[p]}.part(i, step));
    }
    std::vector<Room> rooms(threads);
    job.parallel_for(tasks.size(), threads, [&](Index task, int thread) {
      tasks[task].first->some_rows(job, queries, tasks[task].second, rooms[thread], out);
    });
  }

  const std::vector<double> centre;
  const Index n_columns, n_segments;

 private:
  static constexpr int R = kPointRows, L = kLanes<float>, W = kWidth<float>, kPieceRows = 60;
  static constexpr bool kIntegers = std::is_integral_v<Point>;
  static constexpr Index kStretch = 4800 / W;  // words of a panel that take 19 KB of the cache

  struct Piece {
    Index first_point;
    float largest_weight;
  };
  struct QueryPanel {
    Tile<float> tile;
    float steps[W], offsets[W];
    std::uint32_t crosses[W];
    Buffer<Word<Point>> lines;
    Buffer<double> totals;  // [column][lane], and then a line of squares
  };
  struct Room {
    Room() {}  // not `= default`, under which a vector would clear the tiles
    QueryPanel panels[kGroup];
    Tile<float> spare;
    Buffer<float> row;
    Buffer<Point> points;
  };

  static void put_words(const Point* point, Index begin, Index count, Word<Point>* out) {
    for (Index k = 0; k < count; ++k) {
      std::memcpy(out + k * R, point + (begin + k) * (4 / sizeof(Point)), 4);
    }
  }

  Word<Point>* stored_words(Index k, Index begin) const {
    const Index n_points = round_up(weights_.pieces[k].rows.count, R);
    return &words_[pieces_[k].first_point * depth_ + n_points * begin];
  }

  void pack(const BorrowedMatrix& queries, RowList ids, Room& room, QueryPanel& panel,
            RoundedSums out) const {
    Point *const points = room.points.reserve(L * width_), *point = points;
    float* lines = reinterpret_cast<float*>(panel.lines.reserve(depth_ * W));
    const float* from[L];
    PointTerms terms{};
    for (int lane = 0; lane < W; ++lane) {  // spare lanes repeat the last row
      if (lane < ids.count) {
        if (lane + 1 < ids.count) queries.prefetch(ids[lane + 1]);
        point = points + lane % L * width_;
        const auto [step, moved] =
            round_row(queries, ids[lane], centre.data(), scale_, room.row.reserve(width_), point);
        terms = terms_of(point, width_, step);
        out.norms[ids[lane]] = std::sqrt(-2 * terms.offset) / scale_;
        out.moved[ids[lane]] = moved / scale_;
      }
      from[lane % L] = reinterpret_cast<const float*>(point);
      if (lane % L == L - 1) put_lanes(from, depth_, lines + lane / L * L);
      panel.steps[lane] = terms.step, panel.offsets[lane] = terms.offset;
      panel.crosses[lane] = terms.cross;
    }
  }

  void some_rows(Job& job, const BorrowedMatrix& queries, RowList ids, Room& room,
                 RoundedSums out) const {
    const int size = int(ceil_div(ids.count, W));
    const Index sums = n_columns * W;
    for (int p = 0; p < size; ++p) pack(queries, ids.part(p * W, W), room, room.panels[p], out);
    for (Index s = 0, k = 0; s < n_segments; ++s) {
      for (int p = 0; p < size; ++p) {
        std::fill_n(room.panels[p].totals.reserve(sums + W), sums + W, 0.0);
      }
      for (; k < Index(weights_.segment_ends[s]); ++k) {
        if (k % 64 == 63 && job.stopped()) return;
        for (Index begin = 0; begin < depth_; begin += stretch_) {
          for (QueryPanel* panel = room.panels; panel < room.panels + size; ++panel) {
            kMixesPanels ? add_stretch < kIntegers && kVnni > (k, begin, *panel)
                         : add_stretch<false>(k, begin, *panel);
            if (begin + stretch_ >= depth_) add_entries(k, *panel, room.spare);
          }
        }
      }
      for (int p = 0; p < size; ++p) {
        double* totals = room.panels[p].totals.data();
        for (Index i = 0; i < sums; ++i) totals[i] /= 2;  // as `rough_exp2` doubles
        write_lanes<W>(totals, n_columns, ids.part(p * W, W), n_segments * n_columns,
                       out.sums + s * n_columns);
        write_lanes<W>(totals + sums, 1, ids.part(p * W, W), n_segments, out.squares + s);
      }
    }
  }

  // Piece k against a panel, for the stretch of words from `begin`. The last one leaves each
  // entry's exponent in the tile, as an integer.
  template <bool mixed>
  __attribute__((noinline)) void add_stretch(Index k, Index begin, QueryPanel& panel) const {
    using xsimd::bitwise_cast;
    const Index count = std::min(stretch_, depth_ - begin);
    const Index n_rows = weights_.pieces[k].rows.count;
    const bool last = !kIntegers || begin + count == depth_;
    const Word<Point>*lines = &panel.lines[begin * W], *points = stored_words(k, begin);
    const PointTerms* terms = &terms_[pieces_[k].first_point];
    for (Index first = 0; first < n_rows; first += R, terms += R, points += R * count) {
      const auto entry = [&](int r, int v) { return panel.tile.values[first + r] + v * L; };
      const auto offset = [&](int r, int v) __attribute__((always_inline)) {
        return load(panel.offsets + v * L) + terms[r].offset;
      };
      Vec<Word<Point>> dots[R][kVectors];
      for_block([&](int r, int v) __attribute__((always_inline)) {
        if constexpr (!kIntegers) {
          dots[r][v] = offset(r, v);
        } else if (begin > 0) {
          dots[r][v] = bitwise_cast<std::uint32_t>(load(entry(r, v)));
        } else {
          dots[r][v] = takes_identity(mixed, v) ? load(panel.crosses + v * L) + terms[r].cross : 0u;
        }
      });
      add_products<mixed>(lines, points, count, dots);
      for_block([&](int r, int v) __attribute__((always_inline)) {
        Vec<float> value = bitwise_cast<float>(dots[r][v]);
        if (kIntegers && last) {
          value = xsimd::to_float(bitwise_cast<std::int32_t>(value)) * terms[r].step;
          value = xsimd::fma(value, load(panel.steps + v * L), offset(r, v));
        }
        if (last) {
          value = xsimd::max(value, Vec<float>(-40 * kOctave));
          value = bitwise_cast<float>(xsimd::batch_cast<std::int32_t>(value));
        }
        value.store_unaligned(entry(r, v));
      });
    }
  }

  // From the exponents of piece k to the panel's totals. In one loop with the products, the long
  // chains of operations would fill the processor's queues.
  void add_entries(Index k, QueryPanel& panel, Tile<float>& spare) const {
    Vec<float> squares[kVectors] = {0.f, 0.f, 0.f};
    map_tile(panel.tile.values[0], weights_.pieces[k].rows.count,
             [&](Vec<float> exponent, Index, int v) __attribute__((always_inline)) {
               const Vec<float> entry = rough_exp2(xsimd::bitwise_cast<std::int32_t>(exponent));
               squares[v] = xsimd::fma(entry, entry, squares[v]);
               return entry;
             });
    for (int v = 0; v < kVectors; ++v) {
      (squares[v] * (pieces_[k].largest_weight / 4)).store_aligned(spare.values[0] + v * L);
    }
    add_lanes(spare.values[0], W, &panel.totals[n_columns * W]);
    weights_.add_piece(k, panel.tile, spare, panel.totals.data());
  }

  template <typename Body>
  static GPUSVM_INLINE void for_block(Body&& body) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 6
      for (int r = 0; r < R; ++r) body(r, v);
    }
  }

  const float scale_;
  const Index width_, depth_;  // of a point, in features and in words
  const Index stretch_;
  const TiledWeights<float> weights_;
  Buffer<Word<Point>> words_;  // [piece][stretch][block][word][point]
  std::vector<PointTerms> terms_;
  std::vector<Piece> pieces_;
};

}  // namespace gpusvm
