// One prior's logits or scores, shared among a few neighbouring lanes. A warp thus reads a few whole rows at once,
// with all its loads in flight together. Which lane takes which column depends on neither strides nor stored type.
#pragma once

#include "collectives.h"
#include "storage.h"

namespace ssd::cuda {

// Columns that a lane keeps in registers. Rows of up to 32 times as many are read only once.
template <class Real>
constexpr int kHeld = sizeof(Real) == 4 ? 12 : 4;

// The lanes that share a row number 1 << row_shift.
template <class Real>
int row_shift(int64_t columns) {
  return __builtin_ctz(doubled_to(ceil_div(columns, kHeld<Real>), 1, kWarp));
}

template <class Real>
struct Softmax {
  Real peak, sum;  // the greatest logit, and the sum of all weights
  SSD_DEVICE Real weight(Real logit) const { return Math<Real>::exp(logit - peak); }
};

template <class Real>
class Row {
 public:
  // Lanes with no row to read pass `present` = false, and still take part in the warp's reductions.
  SSD_DEVICE Row(const View& view, int64_t image, int64_t prior, int shift, bool present)
      : view_(view), start_(view.offset(image, prior, 0)), lanes_(1 << shift), columns_(present ? view.size[2] : 0) {}

  // True in one of the lanes of a row that is present.
  SSD_DEVICE bool leads() const { return columns_ > 0 && first_column() == 0; }

  // Calls `visit(column, value)` for this lane's columns.
  template <class Visit>
  SSD_DEVICE void for_each(Visit visit) {
    for (int first = first_column(); first < columns_; first += kHeld<Real> * lanes_) {
      if (first != held_from_) fetch(first);
#pragma unroll
      for (int k = 0; k < kHeld<Real>; ++k) {
        if (first + k * lanes_ < columns_) visit(first + k * lanes_, held_[k]);
      }
    }
  }

  template <class T, class Combine>
  SSD_DEVICE T reduce(T value, Combine combine) const {
    return warp_reduce(value, combine, lanes_);
  }

  // The sum is NaN if a logit is NaN or +inf, or all are -inf. Calls `visit(column, weight)` on the way.
  template <class Visit>
  SSD_DEVICE Softmax<Real> softmax(Visit visit) {
    Softmax<Real> result{-INFINITY, 0};
    for_each([&](int, Real logit) { result.peak = greater(result.peak, logit); });
    result.peak = reduce(result.peak, Greatest{});
    for_each([&](int column, Real logit) {
      const Real weight = result.weight(logit);
      result.sum += weight;
      visit(column, weight);
    });
    result.sum = reduce(result.sum, Sum{});
    return result;
  }

  SSD_DEVICE Softmax<Real> softmax() {
    return softmax([](int, Real) {});
  }

 private:
  SSD_DEVICE int first_column() const { return thread_index() & (lanes_ - 1); }

  SSD_DEVICE void fetch(int first) {
    held_from_ = first;
    with_elements<Real>(view_, [&](auto* data) {
      const auto* source = data + start_ + first * view_.stride[2];
      const int64_t step = lanes_ * view_.stride[2];
      // Converting in a second loop keeps the first free of anything that waits for a load.
      std::remove_pointer_t<decltype(data)> stored[kHeld<Real>] = {};
#pragma unroll
      for (int k = 0; k < kHeld<Real>; ++k) {
        if (first + k * lanes_ < columns_) stored[k] = source[k * step];
      }
#pragma unroll
      for (int k = 0; k < kHeld<Real>; ++k) held_[k] = stored[k];
    });
  }

  const View& view_;
  int64_t start_;
  int lanes_, columns_;
  int held_from_ = -1;
  Real held_[kHeld<Real>] = {};
};

}  // namespace ssd::cuda
