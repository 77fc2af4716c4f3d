#pragma once

#include <cmath>

#include "core/arguments.h"
#include "core/view.h"

namespace ssd {

struct Quota {
  double ratio;
  int64_t min_negatives;

  // How many of an image's background priors to choose.
  SSD_SHARED int64_t negatives(int64_t positives, int64_t background) const {
    const double by_ratio = ceil(ratio * static_cast<double>(positives)), least = static_cast<double>(min_negatives);
    const double wanted = by_ratio > least ? by_ratio : least;
    return wanted < static_cast<double>(background) ? static_cast<int64_t>(wanted) : background;
  }
};

struct MineArgs {
  View loss;     // [B, P]
  View matches;  // [B, P] int64, contiguous
  Quota quota;
  View out;  // [B, P] bool, contiguous
};

inline Quota read_quota(Arguments& in) { return {in.number("ratio"), in.integer("min_negatives")}; }

inline MineArgs read_mine_hard_negatives(Arguments& in) {
  return {in.tensor("loss"), in.indices("matches"), read_quota(in), in.tensor("out")};
}

}  // namespace ssd
