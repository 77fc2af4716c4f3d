#pragma once

#include <algorithm>
#include <limits>

#include "core/arguments.h"
#include "core/box.h"
#include "core/targets.h"

namespace ssd {

constexpr int kBackground = -1;
constexpr int kIgnored = -2;

enum class Force : int32_t { bipartite, argmax, argmax_all, ties, none };

struct MatchArgs {
  View priors;  // [P, 4] or [B, P, 4]
  Targets targets;
  double threshold;
  double ignore_threshold;  // at most `threshold`, and equal to it if nothing is ignored
  Force force;
  double force_threshold;
  Targets ignore_regions;  // without rows if there are none
  View out;                // [B, P] int64, contiguous
};

// The least IoU at which a box forces a match. It is above 0.
template <class T>
T least_forcing_iou(const MatchArgs& args) {
  return std::max(static_cast<T>(args.force_threshold), std::numeric_limits<T>::denorm_min());
}

// Whether a region holds more than half of a prior. A bool, or a mask for vectors.
template <class V>
SSD_SHARED auto is_mostly_inside(const MeasuredBox<V>& prior, const MeasuredBox<V>& region) {
  const V shared = intersection(prior, region);
  return shared + shared > prior.area;
}

inline MatchArgs read_match(Arguments& in) {
  MatchArgs args{};
  args.priors = in.tensor("priors");
  args.targets = in.targets("boxes", "counts");
  args.threshold = in.number("threshold");
  args.ignore_threshold = in.has("ignore_threshold") ? in.number("ignore_threshold") : args.threshold;
  args.force = Force{in.choice("force", {"bipartite", "argmax", "argmax_all", "ties", "none"})};
  args.force_threshold = in.number("force_threshold");
  args.ignore_regions = in.targets("ignore_regions", "region_counts");
  args.out = in.tensor("out");
  return args;
}

}  // namespace ssd
