#pragma once

#include "core/box.h"
#include "core/view.h"

namespace ssd {

enum class Coding : int32_t { encode, decode, encode_backward, decode_backward };

struct BoxCodingArgs {
  Coding coding;
  View input;     // [B, P, 4] boxes to encode, or offsets to decode
  View priors;    // [P, 4] or [B, P, 4]
  View upstream;  // [B, P, 4] gradient of the result; read by the backward codings only
  Variances<double> variances;
  View out;  // [B, P, 4] contiguous: forward in the type to compute in, backward in the input's type
};

}  // namespace ssd
