// Kernel rows of one problem, kept between rounds. The least recently used make room.
#pragma once

#include <vector>

#include "simd.h"

namespace gpusvm {

template <typename T>
class RowCache {
 public:
  void reset(Index n_rows, Index row_length, Index bytes) {
    length_ = row_length, round_ = 0, next_ = 0;
    capacity_ = std::min(n_rows, bytes / (row_length * Index(sizeof(T))));
    holds_all_ = capacity_ == n_rows;
    slot_of_.assign(capacity_ ? n_rows : 0, -1);
    slots_.clear(), oldest_.clear();
    values_.reserve(capacity_ * length_);
  }

  bool holds_all() const { return holds_all_; }

  // Rows found or claimed during a round stay until the next.
  void begin_round() { ++round_, oldest_.clear(), next_ = 0; }

  const T* find(Index row) {
    if (!capacity_ || slot_of_[row] < 0) return nullptr;
    slots_[slot_of_[row]].used = round_;
    return &values_[slot_of_[row] * length_];
  }

  // Room for a row that the caller will fill, or null.
  T* claim(Index row) {
    Index slot = Index(slots_.size());
    if (slot < capacity_) {
      slots_.emplace_back();
    } else {
      if (oldest_.empty()) {
        for (Index s = 0; s < capacity_; ++s) oldest_.push_back({slots_[s].used, s});
        std::sort(oldest_.begin(), oldest_.end());
      }
      while (next_ < capacity_ && slots_[oldest_[next_].second].used == round_) ++next_;
      if (next_ == capacity_) return nullptr;
      slot = oldest_[next_++].second;
      slot_of_[slots_[slot].row] = -1;
    }
    slots_[slot] = {row, round_}, slot_of_[row] = slot;
    return &values_[slot * length_];
  }

 private:
  struct Slot {
    Index row, used;
  };
  Index length_, capacity_, round_, next_;
  bool holds_all_;
  std::vector<Index> slot_of_;
  std::vector<Slot> slots_;
  std::vector<std::pair<Index, Index>> oldest_;
  Buffer<T> values_;
};

}  // namespace gpusvm
