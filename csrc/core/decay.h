// Soft-NMS's rule, once for host and device. V is a float, a double, or a SIMD vector of either.
#pragma once

#include <cstdint>

#include "core/box.h"

namespace ssd {

enum class Soft : int32_t { none, gaussian, linear };

template <class V>
struct Decay {
  Soft soft;
  V sigma, iou_threshold;

  // A pick leaves the score of a box as it is, up to this IoU.
  SSD_SHARED V harmless_iou() const { return soft == Soft::linear ? iou_threshold : Math<V>::constant(0); }

  // What a pick multiplies the score of a box by, past that IoU.
  SSD_SHARED V factor(V iou) const {
    return soft == Soft::linear ? Math<V>::constant(1) - iou : Math<V>::exp(-(iou * iou) / sigma);
  }
};

}  // namespace ssd
