// Priors in groups of one vector, with bounds on the IoU that a box can reach in each group.
// Neighbouring priors share a level and a place, so the bounds rule out nearly all groups, a vector of them at a time.
#pragma once

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {

// A box's best prior, if iou > 0.
template <class T>
struct Claim {
  T iou;
  int32_t prior;

  void improve(const Claim& other) {
    if (other.iou > iou || (other.iou == iou && other.prior < prior)) *this = other;
  }
};

// In each lane, the highest IoU so far and the number of the first rival to reach it.
template <class T>
struct Leaders {
  Vec<T> iou;
  IntVec<T> number;

  SSD_SHARED void challenge(Vec<T> rival_iou, int32_t rival) {
    number = rival_iou > iou ? splat<Int<T>>(rival) : number;
    iou = max(rival_iou, iou);
  }

  // For rivals that are groups of priors.
  SSD_SHARED Claim<T> best() const {
    const T top = reduce_max(iou);
    const IntVec<T> priors = number * kLanes<T> + lane_numbers<Int<T>>();
    return {top, static_cast<int32_t>(reduce_min(iou == top ? priors : splat(std::numeric_limits<Int<T>>::max())))};
  }
};

// The groups whose bounds are above 0 and at least `floor`.
template <class T>
SSD_SHARED Lanes reaching(Vec<T> bounds, T floor) {
  return lanes_of(bounds >= max(floor, std::numeric_limits<T>::min()));
}

// The best of overlap(group) in these blocks, if it reaches `floor`.
template <class T, class Bound, class Overlap>
SSD_SHARED Claim<T> search_blocks(int64_t begin, int64_t end, T floor, const Bound& bound, const Overlap& overlap) {
  Leaders<T> best = {};
  for (int64_t block = begin; block < end; ++block) {
    const Lanes groups = reaching(bound(block), floor);
    if (!groups) continue;
    const int64_t first = block * kLanes<T>;
    for_each_lane(groups, [&](int lane) { best.challenge(overlap(first + lane), first + lane); });
    floor = max(floor, reduce_max(best.iou));
  }
  return best.best();
}

template <class T>
class PriorGroups {
 public:
  using V = Vec<T>;

  const int64_t prior_count, group_count;
  const int64_t block_count;  // a block is a vector of groups

  PriorGroups(const Matrix<T>& priors, int threads)
      : prior_count(priors.rows()),
        group_count(divide_up(prior_count, kLanes<T>)),
        block_count(divide_up(group_count, kLanes<T>)),
        groups_(group_count),
        blocks_(block_count) {
    for_ranges(block_count, threads_for(prior_count * 0.6, threads), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) summarise(priors, block);
    });
  }

  const MeasuredBox<V>& operator[](int64_t group) const { return groups_[group]; }

  // For each group of a block, at least the box's IoU with any of its priors, and 0 only if it overlaps none.
  SSD_SHARED V iou_bound(int64_t block, const MeasuredBox<V>& box) const {
    const Block& b = blocks_[block];
    const V width = min(min(b.x2, box.x2) - max(b.x1, box.x1), b.widest);
    const V height = min(min(b.y2, box.y2) - max(b.y1, box.y1), b.tallest);
    const V shared = min(max(width, V{}) * max(height, V{}), b.largest);
    const V bound = shared / (box.area - shared + max(b.smallest, shared));
    return shared > 0 ? bound * T(1.00001) + std::numeric_limits<T>::min() : V{};  // the slack covers rounding
  }

  // Calls visit(group) wherever the box may overlap a prior with an IoU of at least `floor`, from `first_prior` on.
  template <class Visit>
  SSD_SHARED void for_each_reaching(const MeasuredBox<V>& box, T floor, int64_t first_prior, Visit&& visit) const {
    for (int64_t block = first_prior / (kLanes<T> * kLanes<T>); block < block_count; ++block) {
      for_each_lane(reaching(iou_bound(block, box), floor), [&](int lane) { visit(block * kLanes<T> + lane); });
    }
  }

 private:
  struct Block {
    V x1, y1, x2, y2, widest, tallest, smallest, largest;
  };

  void summarise(const Matrix<T>& priors, int64_t block) {
    Block& b = blocks_[block] = Block{};  // a lane past the last group has no width, so its bound is 0
    for (int lane = 0; lane < kLanes<T> && block * kLanes<T> + lane < group_count; ++lane) {
      const int64_t group = block * kLanes<T> + lane, left = prior_count - group * kLanes<T>;
      Box<V> boxes = priors.boxes(group * kLanes<T>);
      if (left < kLanes<T>) boxes.x2 = mask_of<T>(first_lanes<T>(left)) ? boxes.x2 : boxes.x1;
      const MeasuredBox<V> g = groups_[group] = measure(boxes);
      b.x1[lane] = reduce_min(g.x1), b.y1[lane] = reduce_min(g.y1);
      b.x2[lane] = reduce_max(g.x2), b.y2[lane] = reduce_max(g.y2);
      b.widest[lane] = reduce_max(g.x2 - g.x1), b.tallest[lane] = reduce_max(g.y2 - g.y1);
      b.smallest[lane] = reduce_min(g.area), b.largest[lane] = reduce_max(g.area);
    }
  }

  Buffer<MeasuredBox<V>> groups_;
  Buffer<Block> blocks_;
};

}  // namespace ssd::SSD_ISA
