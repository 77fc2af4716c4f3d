// Box arithmetic, once for host and device. V is a float, a double, or a SIMD vector of either.
// Results are exact only without fused multiply-add: build with -ffp-contract=off and --fmad=false.
#pragma once

#include "core/math.h"

namespace ssd {

// ln(1000 / 16), as in Detectron and torchvision: keeps an untrained head's boxes finite.
constexpr double kMaxLogScale = 4.135166556742356;

template <class V>
struct Box {
  V x1, y1, x2, y2;
};

template <class V>
struct Offsets {
  V x, y, w, h;
};

template <class V>
struct Variances {
  V centre, size;
};

// A box that is safe to intersect, from `measure`.
template <class V>
struct MeasuredBox {
  V x1, y1, x2, y2, area;
};

// Not empty, not inverted, and finite. A bool, or a mask for vectors.
template <class V>
SSD_SHARED auto is_usable(const Box<V>& box) {
  const V zero = Math<V>::constant(0), width = box.x2 - box.x1, area = width * (box.y2 - box.y1);
  return (width > zero) & (area > zero) & (area < Math<V>::constant(HUGE_VAL));
}

// An unusable box becomes a point with a nominal area, whose IoU with anything is 0 without a branch.
template <class V>
SSD_SHARED MeasuredBox<V> measure(const Box<V>& box) {
  const auto usable = is_usable(box);
  const V zero = Math<V>::constant(0), area = (box.x2 - box.x1) * (box.y2 - box.y1);
  return {usable ? box.x1 : zero, usable ? box.y1 : zero, usable ? box.x2 : zero, usable ? box.y2 : zero,
          usable ? area : Math<V>::constant(1)};
}

template <class V>
SSD_SHARED V intersection(const MeasuredBox<V>& a, const MeasuredBox<V>& b) {
  using M = Math<V>;
  const V width = M::lower(a.x2, b.x2) - M::upper(a.x1, b.x1);
  const V height = M::lower(a.y2, b.y2) - M::upper(a.y1, b.y1);
  return M::positive_part(width) * M::positive_part(height);
}

template <class V>
SSD_SHARED V iou(const MeasuredBox<V>& a, const MeasuredBox<V>& b) {
  const V shared = intersection(a, b);
  return shared / (a.area + b.area - shared);
}

template <class V>
SSD_SHARED Offsets<V> encode(const Box<V>& box, const Box<V>& prior, const Variances<V>& variances) {
  using M = Math<V>;
  const V half = M::constant(0.5), width = box.x2 - box.x1, height = box.y2 - box.y1;
  const V prior_width = prior.x2 - prior.x1, prior_height = prior.y2 - prior.y1;
  return {((box.x1 + half * width) - (prior.x1 + half * prior_width)) / (variances.centre * prior_width),
          ((box.y1 + half * height) - (prior.y1 + half * prior_height)) / (variances.centre * prior_height),
          M::log(width / prior_width) / variances.size, M::log(height / prior_height) / variances.size};
}

template <class V>
SSD_SHARED Box<V> encode_gradient(const Offsets<V>& upstream, const Box<V>& box, const Box<V>& prior,
                                  const Variances<V>& variances) {
  const V half = Math<V>::constant(0.5);
  const V x = half * upstream.x / (variances.centre * (prior.x2 - prior.x1));
  const V y = half * upstream.y / (variances.centre * (prior.y2 - prior.y1));
  const V w = upstream.w / (variances.size * (box.x2 - box.x1)), h = upstream.h / (variances.size * (box.y2 - box.y1));
  return {x - w, y - h, x + w, y + h};
}

template <class V>
SSD_SHARED Box<V> decode(const Offsets<V>& offsets, const Box<V>& prior, const Variances<V>& variances) {
  using M = Math<V>;
  const V half = M::constant(0.5), cap = M::constant(kMaxLogScale);
  const V prior_width = prior.x2 - prior.x1, prior_height = prior.y2 - prior.y1;
  const V x = offsets.x * variances.centre * prior_width + (prior.x1 + half * prior_width);
  const V y = offsets.y * variances.centre * prior_height + (prior.y1 + half * prior_height);
  const V half_width = half * (M::exp(M::min(cap, offsets.w * variances.size)) * prior_width);
  const V half_height = half * (M::exp(M::min(cap, offsets.h * variances.size)) * prior_height);
  return {x - half_width, y - half_height, x + half_width, y + half_height};
}

template <class V>
SSD_SHARED Offsets<V> decode_gradient(const Box<V>& upstream, const Offsets<V>& offsets, const Box<V>& prior,
                                      const Variances<V>& variances) {
  using M = Math<V>;
  const V zero = M::constant(0), half = M::constant(0.5), cap = M::constant(kMaxLogScale);
  const V prior_width = prior.x2 - prior.x1, prior_height = prior.y2 - prior.y1;
  const V log_w = offsets.w * variances.size, log_h = offsets.h * variances.size;
  const V w = half * (upstream.x2 - upstream.x1) * prior_width * M::exp(log_w) * variances.size;
  const V h = half * (upstream.y2 - upstream.y1) * prior_height * M::exp(log_h) * variances.size;
  return {(upstream.x1 + upstream.x2) * prior_width * variances.centre,
          (upstream.y1 + upstream.y2) * prior_height * variances.centre, log_w > cap ? zero : w,
          log_h > cap ? zero : h};
}

// NaN stays NaN.
template <class V>
SSD_SHARED Box<V> clip(const Box<V>& box, V height, V width) {
  using M = Math<V>;
  const V zero = M::constant(0);
  return {M::min(width, M::max(zero, box.x1)), M::min(height, M::max(zero, box.y1)),
          M::min(width, M::max(zero, box.x2)), M::min(height, M::max(zero, box.y2))};
}

}  // namespace ssd
