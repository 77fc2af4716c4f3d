#pragma once

#include "core/arguments.h"
#include "core/view.h"

namespace ssd {

struct BoxIouArgs {
  View a;    // [N, 4]
  View b;    // [M, 4]
  View out;  // [N, M] contiguous, in the type to compute in
};

inline BoxIouArgs read_box_iou(Arguments& in) { return {in.tensor("a"), in.tensor("b"), in.tensor("out")}; }

}  // namespace ssd
