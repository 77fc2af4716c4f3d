#pragma once

#include "core/arguments.h"
#include "core/box.h"
#include "core/targets.h"
#include "ops/box_coding.h"
#include "ops/mine_hard_negatives.h"

namespace ssd {

// A prior's entry in `columns` when it is neither positive nor a mined negative.
constexpr int kUnchosen = -1;

// What the forward and the backward pass both use.
struct LossTerms {
  View logits;   // [B, P, C]
  View offsets;  // [B, P, 4]
  View priors;   // [P, 4]
  Targets targets;
  View matches;  // [B, P] int64, contiguous
  Variances<double> variances;
  // Written by the forward pass, read by the backward pass:
  View columns;  // [B, P] int32, contiguous: the column that each prior should predict, or kUnchosen
  View scales;   // [2] in the type to compute in: 1 / max(positives, 1) for each loss, or NaN if that loss is NaN
};

struct LossArgs {
  LossTerms terms;
  View labels;  // int64, [B, G] or [N] like the boxes
  Quota quota;
  View classification, localization;  // scalars in the type to compute in
};

// Each gradient has its input's type and is written whole. A NaN scale fills it with NaN.
struct LossBackwardArgs {
  LossTerms terms;
  View upstream_classification, upstream_localization;  // scalars in the type to compute in
  View logits_gradient;                                 // [B, P, C], laid out densely as [B, P, C] or as [B, C, P]
  View offsets_gradient;                                // [B, P, 4] contiguous
};

template <class T>
SSD_SHARED T smooth_l1(T error) {
  const T size = error < 0 ? -error : error;
  return size < 1 ? T(0.5) * size * size : size - T(0.5);
}

template <class T>
SSD_SHARED T smooth_l1_slope(T error) {
  return Math<T>::min(1, Math<T>::max(-1, error));
}

inline LossTerms read_loss_terms(Arguments& in) {
  LossTerms terms{};
  terms.logits = in.tensor("logits");
  terms.offsets = in.tensor("offsets");
  terms.priors = in.tensor("priors");
  terms.targets = in.targets("boxes", "counts");
  terms.matches = in.indices(in.has("matches") ? "matches" : "default_matches");
  terms.variances = read_variances(in);
  terms.columns = in.tensor("columns");
  terms.scales = in.tensor("scales");
  return terms;
}

inline LossArgs read_multibox_loss(Arguments& in) {
  return {read_loss_terms(in), in.indices("labels"), read_quota(in), in.tensor("classification"),
          in.tensor("localization")};
}

inline LossBackwardArgs read_multibox_loss_backward(Arguments& in) {
  return {read_loss_terms(in), in.tensor("upstream_classification"), in.tensor("upstream_localization"),
          in.tensor("logits_gradient"), in.tensor("offsets_gradient")};
}

}  // namespace ssd
