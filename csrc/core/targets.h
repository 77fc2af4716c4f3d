// A batch's ground-truth boxes, padded or concatenated.
#pragma once

#include "core/view.h"

namespace ssd {

struct Targets {
  View boxes;             // [B, G, 4] padded, or [N, 4]: the images' boxes end to end
  const int64_t* starts;  // null if padded; else B + 1 row numbers, in host memory on every device
};

}  // namespace ssd
