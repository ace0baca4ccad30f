// A row's one-vs-one winner among many classes, from its kernel values and only some of the pairs.
//
// A class that has played all others also shows a loss for each that it beat. So the class with the
// fewest known losses plays next, and wins once it has played: no other can have fewer.
#pragma once

#include "cpu/tiles/votes.h"

namespace gpusvm {

class Election {
 public:
  // V has LIBSVM's k - 1 columns, and `segments` the classes' k + 1 offsets into its rows.
  Election(const double* V, const Index* segments, const double* intercept,
           const std::int32_t* rank, Index k)
      : V_(V), segments_(segments), intercept_(intercept), rank_(rank), k_(k), sums_(k) {}

  Index winner_of(const double* entries) {
    losses_.assign(k_, 0), played_.assign(k_, false);
    // The class of the nearest vector is the likeliest.
    const Index nearest = std::max_element(entries, entries + segments_[k_]) - entries;
    Index best = std::upper_bound(segments_, segments_ + k_, nearest) - segments_ - 1;
    for (Index round = 0; round < 4 + k_ / kColumnsPerRound; ++round) {
      play(best, entries);
      for (Index c = 0; c < k_; ++c) {
        if (losses_[c] * k_ + rank_[c] < losses_[best] * k_ + rank_[best]) best = c;
      }
      if (played_[best]) return best;
    }
    return count_all(entries);
  }

 private:
  // A round reads a column of V, an entry from each cache line, and so takes as long as this many
  // columns do in a count of all pairs.
  static constexpr Index kColumnsPerRound = 16;

  // out[column] = class c's weighted sum.
  void class_sums(Index c, const double* entries, double* __restrict out) const {
    std::fill_n(out, k_ - 1, 0.0);
    for (Index r = segments_[c]; r < segments_[c + 1]; ++r) {
      for (Index j = 0; j < k_ - 1; ++j) out[j] += entries[r] * V_[r * (k_ - 1) + j];
    }
  }

  void play(Index c, const double* entries) {
    class_sums(c, entries, sums_.data());
    losses_[c] = 0, played_[c] = true;
    for (Index other = 0; other < k_; ++other) {
      if (other == c) continue;
      const double* column = V_ + c - (c > other);
      double theirs = 0;
      for (Index r = segments_[other]; r < segments_[other + 1]; ++r) {
        if (r + 32 < segments_[k_]) __builtin_prefetch(column + (r + 32) * (k_ - 1));
        theirs += entries[r] * column[r * (k_ - 1)];
      }
      const Index i = std::min(c, other), j = std::max(c, other);
      const double value =
          sums_[other - (other > c)] + theirs + intercept_[i * (2 * k_ - i - 1) / 2 + j - i - 1];
      const bool won = first_wins(value, rank_[i], rank_[j]) == (c == i);
      losses_[c] += !won, losses_[other] += won && !played_[other];
    }
  }

  Index count_all(const double* entries) {
    table_.resize(3 * (k_ * (k_ - 1) / 2));
    double* values = table_.data() + k_ * (k_ - 1);
    for (Index c = 0; c < k_; ++c) class_sums(c, entries, &table_[c * (k_ - 1)]);
    join_pairs(table_.data(), k_, intercept_, values);
    return winner(values, k_, rank_, sums_.data());
  }

  const double* V_;
  const Index* segments_;
  const double* intercept_;
  const std::int32_t* rank_;
  const Index k_;
  std::vector<double> sums_, table_;
  std::vector<Index> losses_;
  std::vector<char> played_;
};

}  // namespace gpusvm
