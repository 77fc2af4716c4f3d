// Refuses priors in centre form, and boxes in another unit than the priors. Either would train without complaint.
//
// Each test needs evidence from nearly every row, so sound input clears itself within a few rows.
#pragma once

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

#include "cpu/matrix.h"

namespace ssd::SSD_ISA {

template <class T>
class Conventions {
 public:
  static void check(const View& priors, const View& boxes) {
    if (priors.size[0] == 0 || priors.size[1] < kFewestPriors) return;
    check_form(priors);
    check_units(priors, boxes);
  }

 private:
  // Fewer could be an example written by hand.
  static constexpr int64_t kFewestPriors = 16;
  // In units of the image, even the largest priors stay within this of the origin. In pixels, hardly a box does.
  static constexpr T kUnitReach = 4;

  static T reach(const Box<T>& box) { return std::max({-box.x1, -box.y1, box.x2, box.y2}); }
  static T area(const Box<T>& box) { return (box.x2 - box.x1) * (box.y2 - box.y1); }

  static bool is_centre_and_size(const Box<T>& box) {
    return box.x2 > 0 && box.y2 > 0 && (box.x2 < box.x1 || box.y2 < box.y1);
  }

  // The first usable box for which the test holds, or an unusable one.
  template <class Test>
  static Box<T> find(const View& view, Test test) {
    for (int64_t image = 0; image < view.size[0]; ++image) {
      const Matrix<T> rows(view, image);
      for (int64_t row = 0; row < rows.rows(); ++row) {
        if (const Box<T> box = rows.box(row); is_usable(box) && test(box)) return box;
      }
    }
    return {};
  }

  template <class Test>
  static bool any(const View& view, Test test) {
    return is_usable(find(view, test));
  }

  static std::string text(const Box<T>& box) {
    std::ostringstream out;
    out << "[" << box.x1 << ", " << box.y1 << ", " << box.x2 << ", " << box.y2 << "]";
    return out.str();
  }

  // Read as corners, a prior in centre form is inverted unless it is larger than its distance from the origin.
  static void check_form(const View& priors) {
    constexpr int64_t kSamples = 7;
    const Matrix<T> rows(priors, 0);
    bool is_suspect = false;
    for (int64_t i = 1; i <= kSamples; ++i)
      is_suspect |= is_centre_and_size(rows.box((rows.rows() - 1) * i / kSamples));
    if (!is_suspect) return;

    int64_t inverted = 0;
    Box<T> last = {};
    for (int64_t row = 0; row < rows.rows(); ++row) {
      const Box<T> prior = rows.box(row);
      // Copies of one inverted box are padding.
      if (is_centre_and_size(prior) && std::memcmp(&prior, &last, sizeof last)) ++inverted, last = prior;
    }
    if (2 * inverted <= rows.rows()) return;
    throw std::invalid_argument(
        "priors must be x1, y1, x2, y2, but " + std::to_string(inverted) + " of " + std::to_string(rows.rows()) +
        " end before they start, such as " + text(last) +
        ". If they are in centre form, convert them with torchvision.ops.box_convert(priors, 'cxcywh', 'xyxy')");
  }

  static void check_units(const View& priors, const View& boxes) {
    const auto is_near = [](const Box<T>& box) { return reach(box) <= kUnitReach; };
    const auto is_far = [](const Box<T>& box) { return reach(box) > kUnitReach; };
    const Box<T> first = find(boxes, [](const Box<T>&) { return true; });
    if (!is_usable(first)) return;
    if (is_far(first)) {
      // A box of ordinary size that lies outside the image is sound.
      const auto is_huge = [](const Box<T>& box) { return max(box.x2 - box.x1, box.y2 - box.y1) > kUnitReach; };
      if (any(priors, is_far) || any(boxes, is_near) || !any(boxes, is_huge) || !any(priors, is_near)) return;
      refuse("boxes seem to be in pixels", find(boxes, is_huge), "0-1", find(priors, is_near));
    } else {
      // So is a box on the image's first pixel, or any that some prior is small enough to suit.
      const auto is_small = [](const Box<T>& prior) { return area(prior) < kUnitReach; };
      const auto is_distant = [](const Box<T>& prior) { return reach(prior) > kUnitReach * kUnitReach; };
      const auto is_outside = [](const Box<T>& box) { return reach(box) >= 2; };
      const auto is_fraction = [](const Box<T>& box) { return area(box) < 1; };
      if (any(priors, is_small) || any(boxes, is_outside) || !any(boxes, is_fraction) || !any(priors, is_distant))
        return;
      refuse("boxes seem to be in 0-1", find(boxes, is_fraction), "pixels", find(priors, is_distant));
    }
  }

  [[noreturn]] static void refuse(const std::string& finding, const Box<T>& box, const char* unit,
                                  const Box<T>& prior) {
    throw std::invalid_argument(finding + ", such as " + text(box) + ", but priors in " + unit + ", such as " +
                                text(prior) + ". Scale one of them by the image's size, so that both have one unit");
  }
};

}  // namespace ssd::SSD_ISA
