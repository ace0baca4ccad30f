// `RoundPlan` in gpusvm/backends/smo_protocol.py, which describes the fields.
#pragma once

#include "cpu/core/threads.h"

namespace gpusvm {

struct RoundPlan {
  Index whole_variables, whole_rows, working_set, largest_set;
  double set_free_share, whole_free_share, whole_bytes, round_share;
  bool single_rows, collapse;
  double relaxation, active_set, rank;
  bool caches, caches_any_row;
  double read_cost, store_cost, shared_if_fits, shared_if_uses;
  bool mirror;
  double shrink_rows, shrink_share, shrink_work, shrink_variable_work;
};

}  // namespace gpusvm
