#pragma once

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

}  // namespace ssd
