#pragma once

#include "core/box.h"
#include "core/view.h"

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
  View priors;  // [P, 4]; unused without an activation, like the next two
  Variances<double> variances;
  Clipping clipping;
  Selection selection;
  Detections out;
};

}  // namespace ssd
