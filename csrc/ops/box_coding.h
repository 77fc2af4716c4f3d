#pragma once

#include "core/arguments.h"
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

inline Variances<double> read_variances(Arguments& in) {
  const auto [centre, size] = in.pair("variances");
  return {centre, size};
}

inline BoxCodingArgs read_coding(Arguments& in, Coding coding, const char* input, const char* upstream) {
  return {coding, in.tensor(input), in.tensor("priors"), in.tensor(upstream), read_variances(in), in.tensor("out")};
}

// The forward codings have no upstream gradient, so their input stands in for it.
inline BoxCodingArgs read_encode(Arguments& in) { return read_coding(in, Coding::encode, "boxes", "boxes"); }
inline BoxCodingArgs read_decode(Arguments& in) { return read_coding(in, Coding::decode, "offsets", "offsets"); }
inline BoxCodingArgs read_encode_backward(Arguments& in) {
  return read_coding(in, Coding::encode_backward, "boxes", "upstream_out");
}
inline BoxCodingArgs read_decode_backward(Arguments& in) {
  return read_coding(in, Coding::decode_backward, "offsets", "upstream_out");
}

}  // namespace ssd
