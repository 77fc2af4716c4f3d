#pragma once

#include "core/targets.h"

namespace ssd {

constexpr int kBackground = -1;
constexpr int kIgnored = -2;

enum class Force : int32_t { bipartite, argmax, ties, none };

struct MatchArgs {
  View priors;  // [P, 4]
  Targets targets;
  double threshold;
  double ignore_threshold;  // at most `threshold`, and equal to it if nothing is ignored
  Force force;
  View out;  // [B, P] int64, contiguous
};

}  // namespace ssd
