// A cheap way to rule out that two boxes overlap by more than a threshold.
#pragma once

#include "core/box.h"

namespace ssd {

// What IoU > t demands of two boxes. Along each axis they overlap by more than t / (1 + t) of their two lengths, so
// their cores, inset by that share, meet. And their lengths are within a factor t of each other.
template <class X>
struct Outline {
  X x1, y1, x2, y2, width, height, ratio;

  template <class B, class T>
  SSD_SHARED Outline(const B& box, T threshold) : width(box.x2 - box.x1), height(box.y2 - box.y1) {
    using M = Math<X>;
    // The slack covers IoU's rounding, except where areas are so small that they lose digits.
    const T t = threshold * T(0.9999);
    const auto is_precise = width * height * t > T(1e-30);
    ratio = is_precise ? M::constant(t) : M::constant(0);
    const X inset = is_precise ? M::constant(t / (1 + t)) : M::constant(0);
    x1 = box.x1 + inset * width, x2 = box.x2 - inset * width;
    y1 = box.y1 + inset * height, y2 = box.y2 - inset * height;
  }
};

}  // namespace ssd
