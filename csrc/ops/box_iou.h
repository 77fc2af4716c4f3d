#pragma once

#include "core/arguments.h"
#include "core/view.h"

namespace ssd {

struct BoxIouArgs {
  View a;    // [B, N, 4], or [N, 4] for all images
  View b;    // [B, M, 4], likewise
  View out;  // [B, N, M] contiguous, in the type to compute in
};

inline BoxIouArgs read_box_iou(Arguments& in) { return {in.tensor("a"), in.tensor("b"), in.tensor("out")}; }

}  // namespace ssd
