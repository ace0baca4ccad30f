// `RoundPlan` in gpusvm/backends/protocol.py, which describes the fields.
#pragma once

#include "cpu/core/threads.h"

namespace gpusvm {

struct RoundPlan {
  Index whole_variables, whole_rows, working_set;
  double round_share;
  bool single_rows, collapse;
  double active_set, rank;
  bool caches_any_row;
  double read_cost, store_cost, shared_if_fits, shared_if_uses;
  bool mirror;
  double shrink_rows, shrink_share, shrink_work, shrink_variable_work;
};

}  // namespace gpusvm
