#pragma once

#include <utility>

#include "core/arguments.h"
#include "core/box.h"
#include "core/targets.h"
#include "ops/box_coding.h"
#include "ops/match.h"
#include "ops/mine_hard_negatives.h"

namespace ssd {

// A prior's entry in `columns` when it is neither positive nor a mined negative.
constexpr int kUnchosen = -1;

enum class Reduction : int32_t { batch, image, none };

// What the forward and the backward pass both use.
struct LossTerms {
  View logits;   // [B, P, C]
  View offsets;  // [B, P, 4]
  View priors;   // [P, 4] or [B, P, 4]
  Targets targets;
  View matches;  // [B, P] int64, contiguous
  Variances<double> variances;
  View class_weights;  // [C], or null data
  double label_smoothing, beta;
  // Written by the forward pass, read by the backward pass:
  View columns;  // [B, P] int32, contiguous: the column that each prior should predict, or kUnchosen
  View scales;   // [B, 2] in the type to compute in: the factor on each image's two sums, or NaN if that loss is NaN
};

struct LossArgs {
  LossTerms terms;
  View labels;         // int64, [B, G] or [N] like the boxes
  bool finds_matches;  // by `default_matching`, before all else
  Quota quota;
  Reduction reduction;
  View classification, localization;  // in the type to compute in: scalars, or [B] if not reduced
};

// Each gradient has its input's type and is written whole. A NaN scale fills it with NaN.
struct LossBackwardArgs {
  LossTerms terms;
  View upstream_classification, upstream_localization;  // like the losses
  View logits_gradient;                                 // [B, P, C], laid out densely as [B, P, C] or as [B, C, P]
  View offsets_gradient;                                // [B, P, 4] contiguous
};

// The options that shape one prior's two losses, rounded to the type to compute in.
//
// Its classification loss is the sum of -target x log(probability) over the columns. Each column's target is its class
// weight times `spread`, and the prior's own column gets its weight times `kept` on top.
template <class T>
struct Criterion {
  Variances<T> variances;
  T beta, kept, spread;

  Criterion() = default;
  explicit Criterion(const LossTerms& terms)
      : variances{static_cast<T>(terms.variances.centre), static_cast<T>(terms.variances.size)},
        beta(terms.beta),
        kept(1 - terms.label_smoothing),
        spread(terms.label_smoothing / terms.logits.size[2]) {}

  // How far predicted offsets are from those that would give the box.
  SSD_SHARED Offsets<T> error(const Offsets<T>& predicted, const Box<T>& box, const Box<T>& prior) const {
    const Offsets<T> wanted = encode(box, prior, variances);
    return {predicted.x - wanted.x, predicted.y - wanted.y, predicted.w - wanted.w, predicted.h - wanted.h};
  }

  SSD_SHARED T smooth_l1(const Offsets<T>& error) const {
    return smooth_l1(error.x) + smooth_l1(error.y) + smooth_l1(error.w) + smooth_l1(error.h);
  }

  SSD_SHARED T smooth_l1(T error) const {
    const T size = error < 0 ? -error : error;
    return size < beta ? T(0.5) * size * size / beta : size - T(0.5) * beta;
  }

  SSD_SHARED T smooth_l1_slope(T error) const {
    return error == 0 ? 0 : Math<T>::min(1, Math<T>::max(-1, error / beta));  // beta may be 0
  }
};

// Whether the classification loss is the plain cross-entropy by which mining ranks.
inline bool is_plain(const LossTerms& terms) { return !terms.class_weights.data && terms.label_smoothing == 0; }

// A reduction scales each image's sums by this, and divides their total by `divisor`.
template <class T>
SSD_SHARED T image_scale(Reduction reduction, T positives) {
  return reduction != Reduction::image ? 1 : positives > 0 ? 1 / positives : 0;
}

template <class T>
SSD_SHARED T divisor(Reduction reduction, T positives, T images) {
  return reduction == Reduction::none ? 1 : Math<T>::max(1, reduction == Reduction::batch ? positives : images);
}

// An image that does not count adds 0 even if its sum is infinite, but NaN must show.
template <class T>
SSD_SHARED T scaled(T sum, T scale) {
  return scale > 0 || sum != sum ? sum * scale : 0;
}

// What `match` does without options.
inline MatchArgs default_matching(const LossTerms& terms) {
  return {terms.priors, terms.targets, 0.5, 0.5, Force::bipartite, 0, {}, terms.matches};
}

// What the forward pass leaves for the backward pass shares one int32 tensor, since each output costs host time. It
// holds the matches unless the caller gave some, then the scales, then the columns.
inline void lay_out_notes(const View& notes, LossTerms& terms, bool has_matches) {
  const int64_t images = terms.logits.size[0], priors = terms.logits.size[1];
  const bool is_double =
      any_float64(terms.logits, terms.offsets, terms.priors, terms.targets.boxes, terms.class_weights);
  char* end = notes.as<char>();
  const auto take = [&](Dtype dtype, int64_t width) -> View {
    return {std::exchange(end, end + images * width * element_size(dtype)), dtype, {1, images, width}, {0, width, 1}};
  };
  if (!has_matches) terms.matches = take(Dtype::int64, priors);
  terms.scales = take(is_double ? Dtype::float64 : Dtype::float32, 2);
  terms.columns = take(Dtype::int32, priors);
}

inline LossTerms read_loss_terms(Arguments& in) {
  LossTerms terms{};
  terms.logits = in.tensor("logits");
  terms.offsets = in.tensor("offsets");
  terms.priors = in.tensor("priors");
  terms.targets = in.targets("boxes", "counts");
  terms.matches = in.indices("matches");
  terms.variances = read_variances(in);
  terms.class_weights = in.tensor("class_weights");
  terms.label_smoothing = in.number("label_smoothing");
  terms.beta = in.number("beta");
  lay_out_notes(in.tensor("notes"), terms, in.has("matches"));
  return terms;
}

inline LossArgs read_multibox_loss(Arguments& in) {
  return {read_loss_terms(in),
          in.indices("labels"),
          !in.has("matches"),
          read_quota(in),
          Reduction{in.choice("reduction", {"batch", "image", "none"})},
          in.tensor("classification"),
          in.tensor("localization")};
}

inline LossBackwardArgs read_multibox_loss_backward(Arguments& in) {
  return {read_loss_terms(in), in.tensor("upstream_classification"), in.tensor("upstream_localization"),
          in.tensor("logits_gradient"), in.tensor("offsets_gradient")};
}

}  // namespace ssd
