// Priors in groups of one vector, with bounds on the IoU that a box can reach in each group.
// Neighbouring priors share a level and a place, so the bounds rule out nearly all groups, a vector of them at a time.
#pragma once

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {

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
