#pragma once

#include "core/arguments.h"
#include "core/box.h"

namespace ssd {

struct AlignmentOptions {
  int64_t top_k;  // at most P
  double alpha, beta;
  bool ciou;
  double min_size;
};

struct MatchAlignedArgs {
  View scores;     // [B, P, C]
  View predicted;  // [B, P, 4]
  View points;     // [P, 2]
  Targets targets;
  View labels;  // int64, [B, G] or [N] like the boxes
  AlignmentOptions options;
  View matches;  // [B, P] int64, contiguous
  View quality;  // [B, P] contiguous, in the type to compute in
};

inline MatchAlignedArgs read_match_aligned(Arguments& in) {
  const View scores = in.tensor("scores");
  const AlignmentOptions options = {Math<int64_t>::min(in.integer("top_k"), scores.size[1]), in.number("alpha"),
                                    in.number("beta"), in.choice("overlap", {"iou", "ciou"}) == 1,
                                    in.number("min_size")};
  return {scores,  in.tensor("predicted"), in.tensor("points"), in.targets("boxes", "counts"), in.indices("labels"),
          options, in.tensor("matches"),   in.tensor("quality")};
}

// Takes whole and half powers by steps that round alike on every device, which pow does not.
template <class T>
class Power {
 public:
  Power() = default;
  explicit Power(double exponent)
      : exponent_(exponent), halves_(exponent <= 16 && std::fmod(exponent, 0.5) == 0 ? 2 * exponent : -1) {}

  template <class V>
  SSD_SHARED V operator()(V base) const {
    using M = Math<V>;
    if (halves_ < 0) return M::pow(base, exponent_ - V{});
    V result = halves_ & 1 ? M::sqrt(base) : M::constant(1);
    for (int bits = halves_ >> 1; bits; base *= base, bits >>= 1) {
      if (bits & 1) result *= base;
    }
    return result;
  }

 private:
  T exponent_;
  int halves_;
};

// The rules for one box and one point, or for vectors of them.
template <class T>
class Alignment {
 public:
  Alignment() = default;
  explicit Alignment(const AlignmentOptions& options)
      : score_power_(options.alpha), overlap_power_(options.beta), ciou_(options.ciou), min_size_(options.min_size) {}

  // Where a usable box's candidates lie.
  SSD_SHARED Box<T> reach(Box<T> box) const {
    widen(box.x1, box.x2), widen(box.y1, box.y2);
    return box;
  }

  template <class V>
  SSD_SHARED V overlap(const Box<V>& box, const Box<V>& predicted) const {
    using M = Math<V>;
    const V plain = iou(measure(box), measure(predicted));
    if (!ciou_) return plain;
    // Zheng et al., 2020: less the centres' distance over the hull's diagonal, and a term for the aspect ratios.
    const V width = box.x2 - box.x1, height = box.y2 - box.y1;
    const V other_width = predicted.x2 - predicted.x1, other_height = predicted.y2 - predicted.y1;
    const V x = (box.x1 + T(0.5) * width) - (predicted.x1 + T(0.5) * other_width);
    const V y = (box.y1 + T(0.5) * height) - (predicted.y1 + T(0.5) * other_height);
    const V hull_width = M::max(box.x2, predicted.x2) - M::min(box.x1, predicted.x1);
    const V hull_height = M::max(box.y2, predicted.y2) - M::min(box.y1, predicted.y1);
    const V distance = (x * x + y * y) / (hull_width * hull_width + hull_height * hull_height);
    const V turn = M::atan2(width, height) - M::atan2(other_width, other_height);
    const V aspect = T(4 / (M_PI * M_PI)) * (turn * turn);
    return M::max(plain - (distance + aspect * aspect / (aspect + (1 - plain) + T(1e-7))), V{});
  }

  // 0 in place of NaN.
  template <class V>
  SSD_SHARED V metric(V score, V overlap) const {
    return Math<V>::max(score_power_(score) * overlap_power_(overlap), V{});
  }

  static SSD_SHARED T quality(T metric, T best_metric, T best_overlap) {
    return metric * best_overlap / (best_metric + T(1e-9));
  }

 private:
  SSD_SHARED void widen(T& low, T& high) const {
    const T size = high - low, centre = low + T(0.5) * size;
    if (size < min_size_) low = centre - min_size_ / 2, high = centre + min_size_ / 2;
  }

  Power<T> score_power_, overlap_power_;
  bool ciou_;
  T min_size_;
};

// Whether some point within the hull can be strictly inside the box. For a point, pass it as both corners.
template <class V, class T>
SSD_SHARED auto reaches(const Box<T>& box, const Box<V>& hull) {
  return (hull.x2 > box.x1) & (hull.x1 < box.x2) & (hull.y2 > box.y1) & (hull.y1 < box.y2);
}

}  // namespace ssd
