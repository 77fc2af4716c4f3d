#pragma once

#include "core/arguments.h"
#include "core/view.h"

namespace ssd {

// For nms and batched_nms. The kernel returns how many indices it wrote.
struct NmsArgs {
  View boxes;   // [N, 4]
  View scores;  // [N]
  View groups;  // [N] int64 of any value; null data if all boxes are one group
  double iou_threshold;
  View out;  // [N] int64, contiguous
};

inline NmsArgs read_nms(Arguments& in) {
  return {in.tensor("boxes"), in.tensor("scores"), {}, in.number("iou_threshold"), {}};
}

inline NmsArgs read_batched_nms(Arguments& in) {
  NmsArgs args = read_nms(in);
  args.groups = in.tensor("idxs");
  return args;
}

}  // namespace ssd
