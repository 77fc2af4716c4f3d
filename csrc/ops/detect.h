#pragma once

#include <algorithm>

#include "core/arguments.h"
#include "core/box.h"
#include "core/decay.h"
#include "core/view.h"
#include "ops/box_coding.h"

namespace ssd {

// `none` is multiclass_nms, whose scores and boxes are final. The others are detect, which decodes.
enum class Activation : int32_t { none, softmax, sigmoid };

struct Clipping {
  bool enabled;
  View sizes;  // [B, 2] height and width, floating; null data if all images have the size below
  double height, width;
};

struct Selection {
  double score_threshold;
  int64_t top_k;  // at most P
  double iou_threshold;
  bool class_agnostic;
  bool best_class_only;
  Soft soft;
  double sigma;
};

// Contiguous, and written whole. Boxes and scores are in the type to compute in, the rest int64.
struct Detections {
  View boxes;                    // [B, K, 4]
  View scores, labels, indices;  // [B, K]
  View counts;                   // [B]
};

struct DetectArgs {
  Activation activation;
  View scores;  // [B, P, C] scores or logits; P x C is at most 2^31
  View boxes;   // [B, P, 4] boxes or offsets
  View priors;  // [P, 4] or [B, P, 4]; unused without an activation, like the next two
  Variances<double> variances;
  Clipping clipping;
  Selection selection;
  Detections out;
};

// What multiclass_nms and detect share.
inline DetectArgs read_detection(Arguments& in, const char* scores, const char* boxes) {
  DetectArgs args{};
  args.scores = in.tensor(scores);
  args.boxes = in.tensor(boxes);
  const int64_t priors = args.scores.size[1];
  args.selection.score_threshold = in.number("score_threshold");
  args.selection.top_k = in.has("top_k") ? std::min(in.integer("top_k"), priors) : priors;
  args.selection.iou_threshold = in.number("iou_threshold");
  args.selection.class_agnostic = in.flag("class_agnostic");
  args.selection.best_class_only = in.flag("best_class_only");
  args.selection.soft = in.has("soft") ? Soft{in.choice("soft", {"none", "gaussian", "linear"})} : Soft::none;
  args.selection.sigma = in.number("sigma");
  args.out = {in.tensor("out_boxes"), in.tensor("out_scores"), in.tensor("labels"), in.tensor("indices"),
              in.tensor("counts")};
  return args;
}

inline DetectArgs read_multiclass_nms(Arguments& in) { return read_detection(in, "scores", "boxes"); }

inline DetectArgs read_detect(Arguments& in) {
  DetectArgs args = read_detection(in, "logits", "offsets");
  args.activation = Activation{in.choice("activation", {"none", "softmax", "sigmoid"})};
  args.priors = in.tensor("priors");
  args.variances = read_variances(in);
  args.clipping = in.has("height") ? Clipping{true, {}, in.number("height"), in.number("width")}
                                   : Clipping{in.has("image_size"), in.tensor("image_size"), 0, 0};
  return args;
}

}  // namespace ssd
