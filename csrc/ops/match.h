#pragma once

#include "core/arguments.h"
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

inline MatchArgs read_match(Arguments& in) {
  MatchArgs args{};
  args.priors = in.tensor("priors");
  args.targets = in.targets("boxes", "counts");
  args.threshold = in.number("threshold");
  args.ignore_threshold = in.has("ignore_threshold") ? in.number("ignore_threshold") : args.threshold;
  args.force = Force{in.choice("force", {"bipartite", "argmax", "ties", "none"})};
  args.out = in.tensor("out");
  return args;
}

}  // namespace ssd
