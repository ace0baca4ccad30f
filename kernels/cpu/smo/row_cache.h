// Rows of the kernel matrix among a list of data rows. The least recently used make room.
#pragma once

#include <vector>

#include "cpu/tiles/workspace.h"

namespace gpusvm {

// Rows and columns go by their position in the list.
template <typename T>
class RowCache {
 public:
  void reset(RowList members, Index bytes = std::numeric_limits<Index>::max()) {
    members_ = members, length_ = round_up(members.count, W), round_ = 0, next_ = 0;
    capacity_ = std::min(members.count, bytes / std::max<Index>(length_ * sizeof(T), 1));
    slot_of_.assign(capacity_ ? members.count : 0, -1);
    slots_.clear(), oldest_.clear();
    values_.reserve(capacity_ * length_);
  }

  Index size() const { return Index(slots_.size()); }
  Index bytes() const { return size() * length_ * Index(sizeof(T)); }
  bool holds_all() const { return capacity_ == members_.count; }
  Index capacity() const { return capacity_; }

  // Null if absent. Threads may share this.
  const T* find(Index row) const { return capacity_ && slot_of_[row] >= 0 ? at(row) : nullptr; }

  // Room for a row that the caller will fill. It displaces none that the last `fill` wanted.
  T* claim(Index row) {
    Index slot = size();
    if (slot < capacity_) {
      slots_.emplace_back();
    } else {
      if (oldest_.empty()) {
        for (Index s = 0; s < capacity_; ++s) oldest_.push_back({slots_[s].used, s});
        std::sort(oldest_.begin(), oldest_.end());
      }
      slot = oldest_[next_++].second;
      slot_of_[slots_[slot].row] = -1;
    }
    slots_[slot] = {row, round_}, slot_of_[row] = slot;
    return at(row);
  }

  // Computes those of the `wanted` rows that are absent, and returns their number. All must fit.
  // With `mirror`, entries are copied from the rows present, however scattered they are.
  Index fill(Team& team, const Formula& formula, const ConvertedRows<T>& rows, RowList wanted,
             bool mirror) {
    ++round_, next_ = 0, oldest_.clear(), fresh_.clear();
    for (Index i = 0; i < wanted.count; ++i) {
      if (find(wanted[i])) slots_[slot_of_[wanted[i]]].used = round_;
    }
    for (Index i = 0; i < wanted.count; ++i) {
      if (!find(wanted[i])) claim(wanted[i]), fresh_.push_back(std::int32_t(wanted[i]));
    }
    if (!fresh_.empty()) compute_fresh(team, formula, rows, mirror);
    return Index(fresh_.size());
  }

 private:
  static constexpr int W = kWidth<T>, L = kLanes<T>;

  T* at(Index row) const { return &values_[slot_of_[row] * length_]; }

  void compute_fresh(Team& team, const Formula& formula, const ConvertedRows<T>& rows,
                     bool mirror) {
    const Index n = members_.count, n_fresh = Index(fresh_.size()), before = size() - n_fresh;
    fresh_ids_.resize(n_fresh);
    std::sort(fresh_.begin(), fresh_.end());
    for (Index i = 0; i < n_fresh; ++i) fresh_ids_[i] = std::int32_t(members_[fresh_[i]]);
    const int threads = team.threads_for(double(n_fresh) * n, rows.cost);
    if (rows.sparse) return compute_rows(team, threads, formula, rows);

    // The bits of a dense entry do not depend on which of its two rows is which, so it can be
    // copied from the other. That pays unless the copies are few and scattered.
    const bool mirrors = mirror || n_fresh * rows.cost > 100 * n || n_fresh + 32 > n;
    order_.clear();
    for (Index i = 0, next = 0; mirrors && i < n; ++i) {
      const bool is_fresh = next < n_fresh && fresh_[next] == i;
      next += is_fresh;
      if (slot_of_[i] >= 0 && !is_fresh) order_.push_back(std::int32_t(i));
    }
    if (mirrors) order_.insert(order_.end(), fresh_.begin(), fresh_.end());
    for (Index i = 0; i < n; ++i) {
      if (!mirrors || slot_of_[i] < 0) order_.push_back(std::int32_t(i));
    }
    // The columns of a fresh row that are copied, not computed, come first.
    const auto copied = [&](Index i) { return mirrors ? before + i / W * W : 0; };
    compute_columns(team, threads, formula, rows, copied);
    team.job.parallel_for(mirrors ? ceil_div(n_fresh, W) : 0, threads, [&](Index task, int) {
      const Index first = (ceil_div(n_fresh, W) - 1 - task) * W;
      const auto line = [&](Index j) { return at(order_[j]); };
      transpose_into(first, 0, copied(first), line, &fresh_[first]);
    });
  }

  // The members take the lanes, as they do wherever else a sparse row's entries are computed.
  void compute_rows(Team& team, int threads, const Formula& formula, const ConvertedRows<T>& rows) {
    const RowList fresh = list_of(fresh_ids_);
    team.job.parallel_for(length_ / W, threads, [&](Index p, int thread) {
      Workspace<T>& room = team.rooms[thread];
      const PanelGroup<T> group(rows, *rows.matrix, members_.part(p * W, W), room);
      for (Index first = 0; first < fresh.count; first += kTileRows) {
        const RowList ids = fresh.part(first, kTileRows);
        group.for_tiles(formula, rows, ids, room, [&](int, const Tile<T>& tile) {
          for (Index r = 0; r < ids.count; ++r) {
            std::copy_n(tile.values[r], W, at(fresh_[first + r]) + p * W);
          }
        });
      }
    });
  }

  // The fresh rows take the lanes, so that only they are packed.
  template <typename Copied>
  void compute_columns(Team& team, int threads, const Formula& formula,
                       const ConvertedRows<T>& rows, Copied&& copied) {
    const Index n = members_.count, n_fresh = Index(fresh_.size()), step = group_rows(rows);
    const Index groups = ceil_div(n_fresh, step),
                parts = threads > 1 ? ceil_div(4 * threads, groups) : 1;
    team.job.parallel_for(groups * parts, threads, [&](Index task, int thread) {
      const Index first = task / parts * step, skipped = copied(first);
      const Index length = round_up(ceil_div(n - skipped, parts), kTileRows);
      const Index begin = skipped + task % parts * length, end = std::min(begin + length, n);
      if (begin >= end) return;
      Workspace<T>& room = team.rooms[thread];
      PanelGroup<T> group(rows, *rows.matrix, list_of(fresh_ids_).part(first, step), room);
      const int n_panels = group.size;
      for (Index j = begin; j < end && !team.job.stopped(); j += kTileRows) {
        const Index count = std::min<Index>(kTileRows, end - j);
        std::int32_t ids[kTileRows];
        for (Index r = 0; r < count; ++r) ids[r] = std::int32_t(members_[order_[j + r]]);
        group.size = n_panels;
        while (copied(first + (group.size - 1) * W) >= j + count) --group.size;
        group.for_tiles(formula, rows, {ids, 0, count}, room, [&](int p, const Tile<T>& tile) {
          const auto line = [&](Index column) { return tile.values[column - j]; };
          transpose_into(first + p * W, j, j + count, line, nullptr);
        });
      }
    });
  }

  // For a panel's worth of fresh rows, and j from `begin` to `end`, sets a row's entry at order_[j]
  // to line(j)[lane] or, given `places`, to line(j)[places[lane]].
  template <typename Line>
  GPUSVM_INLINE void transpose_into(Index first, Index begin, Index end, Line&& line,
                                    const std::int32_t* places) {
    const int lanes = int(std::min<Index>(W, Index(fresh_.size()) - first));
    T* to[W];
    for (int lane = 0; lane < lanes; ++lane) to[lane] = at(fresh_[first + lane]);
    for (Index j = begin; j < end; j += L) {
      const int count = int(std::min<Index>(L, end - j));
      const std::int32_t* columns = &order_[j];
      const T* from[L];
      bool adjacent = count == L;
      for (int l = 0; l < count; ++l) from[l] = line(j + l), adjacent &= columns[l] == *columns + l;
      for (int lane = 0; lane < lanes; lane += L) {
        const int width = std::min(L, lanes - lane);
        if (adjacent && (!places || (width == L && places[lane + L - 1] == places[lane] + L - 1))) {
          Vec<T> square[L];
          for (int l = 0; l < L; ++l) square[l] = load(from[l] + (places ? places[lane] : lane));
          transpose(square);
          for (int l = 0; l < width; ++l) square[l].store_unaligned(to[lane + l] + *columns);
          continue;
        }
        for (int i = lane; i < lane + width; ++i) {
          for (int l = 0; l < count; ++l) to[i][columns[l]] = from[l][places ? places[i] : i];
        }
      }
    }
  }

  struct Slot {
    Index row, used;
  };
  RowList members_{};
  Index length_ = 0, capacity_ = 0, round_, next_;
  std::vector<Index> slot_of_;
  std::vector<Slot> slots_;
  std::vector<std::pair<Index, Index>> oldest_;
  Buffer<T> values_;
  // Within `fill`: the order of the columns, the new rows, and the data rows behind those.
  std::vector<std::int32_t> order_, fresh_, fresh_ids_;
};

// Cached rows are cold, and their places too scattered for the processor to foresee.
template <typename Stored, typename T>
void gather(const Stored* __restrict row, const std::vector<std::int32_t>& places,
            T* __restrict out, Index first = 0) {
  constexpr Index kAhead = 96;
  const std::int32_t* at = places.data();
  const Index n = Index(places.size());
  Index k = first;
  for (; k + kAhead + 4 <= n; k += 4) {
    __builtin_prefetch(row + at[k + kAhead]), __builtin_prefetch(row + at[k + kAhead + 2]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) out[k + i] = T(row[at[k + i]]);
  }
  for (; k < n; ++k) out[k] = T(row[at[k]]);
}

// The processor cannot follow a tile's worth of rows at once, so ask for a later panel's stretch.
template <typename T>
GPUSVM_INLINE const T* prefetching(const T* line) {
  for (int i = 0; i < kWidth<T>; i += 64 / sizeof(T))
    __builtin_prefetch(line + 2 * kWidth<T> + i, 0, 2);
  return line;
}

// totals[i] = sum over r of weights[r] * lines[r][i], in the order that computed tiles are summed.
// `length` is a whole number of panels.
template <typename T>
void sum_stored_rows(Team& team, const std::vector<const T*>& lines, const std::vector<T>& weights,
                     Index length, double* totals) {
  constexpr int W = kWidth<T>;
  const Index count = Index(lines.size());
  const int threads = team.threads_for(double(count) * length, 0);
  const Index step = round_up(ceil_div(length, 2 * threads * ceil_div(length, 8192)), W);
  team.job.parallel_for(ceil_div(length, step), threads, [&](Index task, int) {
    const Index begin = task * step, end = std::min(begin + step, length);
    std::fill(totals + begin, totals + end, 0.0);
    for (Index first = 0; first < count; first += kTileRows) {
      for (Index i = begin; i < end; i += W) {
        const auto line = [&](Index r) { return prefetching(lines[first + r] + i); };
        add_weighted(&weights[first], std::min<Index>(kTileRows, count - first), line, totals + i);
      }
    }
  });
}

}  // namespace gpusvm
