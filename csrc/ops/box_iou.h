#pragma once

#include "core/view.h"

namespace ssd {

struct BoxIouArgs {
  View a;    // [N, 4]
  View b;    // [M, 4]
  View out;  // [N, M] contiguous, in the type to compute in
};

}  // namespace ssd
