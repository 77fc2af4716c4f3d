// A tile of priors in a block's registers, and the boxes that it meets, which wait in shared memory.
#pragma once

#include <climits>

#include "cuda/collectives.h"
#include "cuda/images.h"
#include "cuda/keys.h"
#include "ops/match.h"

namespace ssd::cuda {

constexpr int kTilePriors = 128;

// Unlike `measure`, this leaves an unusable box as it is. Its IoU with a usable one is then 0 or NaN.
template <class Real>
SSD_DEVICE MeasuredBox<Real> with_area(const Box<Real>& box) {
  return {box.x1, box.y1, box.x2, box.y2, (box.x2 - box.x1) * (box.y2 - box.y1)};
}

// An unusable box is turned inside out, so that it touches nothing and adds nothing to a hull.
template <class Real>
SSD_DEVICE MeasuredBox<Real> inside_out_unless(bool usable, const Box<Real>& box) {
  return with_area(usable ? box : Box<Real>{INFINITY, INFINITY, -INFINITY, -INFINITY});
}

// Not for NaN. Floats go as integers of the same order, which recent GPUs reduce in one instruction.
template <bool kMayBeNegative, class Real, class Pick>
SSD_DEVICE Real warp_extreme(Real value, Pick pick) {
  if constexpr (sizeof(Real) == 4) {
    const auto flipped = [](int bits) { return kMayBeNegative ? bits ^ (bits >> 31 & INT_MAX) : bits; };
    return __int_as_float(flipped(warp_reduce(flipped(__float_as_int(value)), pick)));
  } else {
    return warp_reduce(value, pick);
  }
}

// Each lane holds kPerLane priors, with the best box so far for each. All methods need the whole block.
template <class Real, int kPerLane>
class PriorTile {
 public:
  static constexpr int kThreads = kTilePriors / kPerLane, kWarps = kThreads / kWarp;

  // `read(index)` gives a prior. Past the end, a lane holds a copy of the last, which loses every tie to the original.
  template <class Read>
  SSD_DEVICE PriorTile(int start, int end, Read read) : start_(start) {
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      const Box<Real> prior = read(lesser(index(k), end - 1));
      const bool usable = is_usable(prior);
      priors_[k] = inside_out_unless(usable, prior);
      best_iou_[k] = usable ? 0 : -1, best_box_[k] = INT_MAX, is_inside_[k] = false;
    }
    hull_ = {priors_[0].x1, priors_[0].y1, priors_[0].x2, priors_[0].y2};
#pragma unroll
    for (int k = 1; k < kPerLane; ++k) {
      const MeasuredBox<Real>& prior = priors_[k];
      hull_ = {std::fmin(hull_.x1, prior.x1), std::fmin(hull_.y1, prior.y1), std::fmax(hull_.x2, prior.x2),
               std::fmax(hull_.y2, prior.y2)};
    }
    hull_ = {warp_extreme<true>(hull_.x1, Least{}), warp_extreme<true>(hull_.y1, Least{}),
             warp_extreme<true>(hull_.x2, Greatest{}), warp_extreme<true>(hull_.y2, Greatest{})};
  }

  // Shows every box to the priors. One thread then calls `note(box, iou, prior)` with the box's best prior in the tile,
  // or with an IoU of 0.
  template <class Note>
  SSD_DEVICE void meet(const Truth& truth, Note note) {
    auto& stage = shared<Stage>();
    for (int first = 0; first < truth.count; first += kThreads) {
      const int count = fill_stage(truth, first);
      for_each_near(count, [&](int slot, const MeasuredBox<Real>& box) {
        const Best best = meet_box(box, first + slot);
        if (lane_index() == 0) stage.bests[warp_index()][slot] = best;
      });
      __syncthreads();
      if (thread_index() >= count) continue;
      Best best = stage.bests[0][thread_index()];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const Best other = stage.bests[warp][thread_index()];
        if (other.iou > best.iou || (kPerLane > 1 && other.iou == best.iou && other.prior < best.prior)) best = other;
      }
      note(first + thread_index(), best.iou, best.prior);
    }
  }

  // A usable prior that overlaps nothing has IoU 0 with every usable box, which a threshold of 0 accepts.
  SSD_DEVICE void default_to_first_box(const Truth& truth) {
    int first = INT_MAX;
    for (int box = lane_index(); box < truth.count && first == INT_MAX; box += kWarp) {
      if (is_usable(truth.box<Real>(box))) first = box;
    }
    first = warp_reduce(first, Least{});
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (best_iou_[k] == 0) best_box_[k] = first, best_iou_[k] = first == INT_MAX ? -1 : 0;
    }
  }

  SSD_DEVICE void meet_regions(const Truth& regions) {
    for (int first = 0; first < regions.count; first += kThreads) {
      for_each_near(fill_stage(regions, first), [&](int, const MeasuredBox<Real>& region) {
#pragma unroll
        for (int k = 0; k < kPerLane; ++k) is_inside_[k] |= is_mostly_inside(priors_[k], region);
      });
      __syncthreads();
    }
  }

  // Calls `visit(offset, iou, box, is_inside_a_region)` for the prior at start + thread_index() + offset.
  template <class Visit>
  SSD_DEVICE void for_each_result(int end, Visit visit) const {
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (index(k) < end) visit(k * kThreads, best_iou_[k], best_box_[k], is_inside_[k]);
    }
  }

 private:
  struct alignas(2 * sizeof(Real)) Best {
    Real iou;
    int prior;
  };

  // A thread fills one slot, and only that thread reads the slot's bests.
  struct Stage {
    Quad<Real> corners[kThreads];
    Real areas[kThreads];
    Best bests[kWarps][kThreads];
  };

  SSD_DEVICE int index(int k) const { return start_ + thread_index() + k * kThreads; }

  // Gives the number of slots filled.
  static SSD_DEVICE int fill_stage(const Truth& truth, int first) {
    auto& stage = shared<Stage>();
    const int slot = thread_index(), count = lesser(truth.count - first, kThreads);
    if (slot < count) {
      const Box<Real> given = truth.box<Real>(first + slot);
      const MeasuredBox<Real> box = inside_out_unless(is_usable(given), given);
      stage.corners[slot] = {box.x1, box.y1, box.x2, box.y2}, stage.areas[slot] = box.area;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) stage.bests[warp][slot] = {};
    }
    __syncthreads();
    return count;
  }

  // Calls `visit(slot, box)`, in rising order, for the staged boxes that touch the hull of this warp's priors.
  template <class Visit>
  SSD_DEVICE void for_each_near(int count, Visit visit) const {
    const auto& stage = shared<Stage>();
#pragma unroll 1
    for (int first = 0; first < count; first += kWarp) {
      const auto [x1, y1, x2, y2] = stage.corners[lesser(first + lane_index(), count - 1)];
      const bool touches = (x1 < hull_.x2) & (x2 > hull_.x1) & (y1 < hull_.y2) & (y2 > hull_.y1);
      for (unsigned near = ballot(touches & (first + lane_index() < count)); near; near &= near - 1) {
        const int slot = first + __ffs(near) - 1;
        const Quad<Real> box = stage.corners[slot];
        visit(slot, MeasuredBox<Real>{box.a, box.b, box.c, box.d, stage.areas[slot]});
      }
    }
  }

  // Gives all lanes the box's best prior in this warp.
  SSD_DEVICE Best meet_box(const MeasuredBox<Real>& box, int number) {
    Best own = {0, index(0)};
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (intersection(box, priors_[k]) > 0) {
        const Real overlap = iou(box, priors_[k]);
        if (overlap > best_iou_[k]) best_iou_[k] = overlap, best_box_[k] = number;
        if (k == 0 || overlap > own.iou) own = {overlap, index(k)};
      }
    }
    const Real top = warp_extreme<false>(own.iou, Greatest{});
    return {top, warp_reduce(own.iou == top ? own.prior : INT_MAX, Least{})};
  }

  int start_;
  MeasuredBox<Real> priors_[kPerLane];
  Real best_iou_[kPerLane];  // -1 if the prior can match nothing
  int best_box_[kPerLane];
  bool is_inside_[kPerLane];
  Box<Real> hull_;
};

}  // namespace ssd::cuda
