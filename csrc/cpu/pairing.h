// The greedy pairing of boxes and priors, with a few searches for each pair however many boxes want the same priors.
//
// A free box and a free prior that are each other's best are a greedy pair, whatever else is still undecided. To find
// one, go from a box to its best prior, from there to that prior's best box, and so on. The overlap grows along this
// chain, so it ends in such a pair, and the rest of the chain stays valid for finding the next.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/prior_groups.h"

namespace ssd::SSD_ISA {

// A usable box.
template <class T>
struct Claimant : Claim<T> {
  MeasuredBox<T> box;
  int32_t index;
};

template <class T>
class Pairing {
 public:
  Pairing(const PriorGroups<T>& priors, T least_iou) : priors_(priors), least_iou_(least_iou) {}

  // Writes each box's index at its prior, if it gets one. The boxes arrive with their best priors, and are used up.
  void pair_off(std::vector<Claimant<T>>& boxes, int64_t* out) {
    line_up(boxes);
    for (first_ = 0; first_ < static_cast<int64_t>(line_.size()); ++first_) {
      const Claimant<T>& claimant = *line_[first_];
      if (claimant.iou == 0) continue;
      // No later box in the line can beat this one at its first choice.
      is_taken(claimant.prior) ? follow_chain(out) : settle(first_, out);
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  // A vector of neighbours in the line. A settled box has no width.
  struct Rivals {
    MeasuredBox<V> boxes;
    IntVec<T> indices;
    T bound;  // on their IoU with any prior
  };

  // A box in the chain, and the claim that brought it there: it is that prior's best box.
  struct Link {
    int64_t place;
    Claim<T> entry;
  };

  // Puts the boxes in order of their best IoU.
  void line_up(std::vector<Claimant<T>>& boxes) {
    line_.clear();
    for (Claimant<T>& claimant : boxes) {
      if (claimant.iou > 0) line_.push_back(&claimant);
    }
    std::sort(line_.begin(), line_.end(), [](auto* a, auto* b) { return a->iou != b->iou ? a->iou > b->iou : a < b; });
    rivals_.zeros(divide_up(line_.size(), kWidth));
    for (size_t place = 0; place < line_.size(); ++place) {
      const Claimant<T>& claimant = *line_[place];
      Rivals& rivals = rivals_[place / kWidth];
      const int lane = place % kWidth;
      rivals.boxes.x1[lane] = claimant.box.x1, rivals.boxes.y1[lane] = claimant.box.y1;
      rivals.boxes.x2[lane] = claimant.box.x2, rivals.boxes.y2[lane] = claimant.box.y2;
      rivals.boxes.area[lane] = claimant.box.area, rivals.indices[lane] = claimant.index;
      if (lane == 0) rivals.bound = claimant.iou;
    }
    taken_.zeros(priors_.group_count);
    used_up_.zeros(priors_.block_count);
  }

  bool is_taken(int32_t prior) const { return taken_[prior / kWidth] >> prior % kWidth & 1; }

  // Gives the box the prior that it claims, unless their IoU is too low, and takes it out of the line.
  void settle(int64_t place, int64_t* out) {
    Claimant<T>& claimant = *line_[place];
    if (claimant.iou >= least_iou_) {
      out[claimant.prior] = claimant.index;
      const int64_t group = claimant.prior / kWidth;
      taken_[group] |= Lanes{1} << claimant.prior % kWidth;
      if (taken_[group] == first_lanes<T>(kWidth)) used_up_[group / kWidth] |= Lanes{1} << group % kWidth;
    }
    claimant.iou = 0;
    rivals_[place / kWidth].boxes.x2[place % kWidth] = claimant.box.x1;
  }

  // Settles the first box in the line, and every box that it meets on the way.
  void follow_chain(int64_t* out) {
    for (chain_.assign(1, {first_, {least_iou_, -1}}); !chain_.empty();) {
      const Link link = chain_.back();
      Claimant<T>& claimant = *line_[link.place];
      if (is_taken(claimant.prior)) static_cast<Claim<T>&>(claimant) = best_free_prior(claimant.box, link.entry.iou);
      const bool is_decided = claimant.iou < least_iou_ || claimant.prior == link.entry.prior;
      const Link next = is_decided ? link : best_box(claimant, link.place);
      if (next.place == link.place) {
        settle(link.place, out);
        chain_.pop_back();
      } else {
        chain_.push_back(next);
      }
    }
  }

  Claim<T> best_free_prior(const MeasuredBox<T>& own, T floor) const {
    const MeasuredBox<V> box = splat_box(own);
    const auto bound = [&](int64_t block) {
      if (used_up_[block] == first_lanes<T>(kWidth)) return V{};
      return mask_of<T>(used_up_[block]) ? V{} : priors_.iou_bound(block, box);
    };
    return search_blocks(0, priors_.block_count, floor, bound,
                         [&](int64_t group) { return mask_of<T>(taken_[group]) ? V{} : iou(priors_[group], box); });
  }

  // The best unsettled box for the prior that the one at `place` claims.
  Link best_box(const Claimant<T>& claimant, int64_t place) const {
    const MeasuredBox<V> prior = splat_box(box_in_lane(priors_[claimant.prior / kWidth], claimant.prior % kWidth));
    Link best = {place, claimant};
    Int<T> best_index = claimant.index;
    const int64_t end = divide_up(line_.size(), kWidth);
    for (int64_t group = first_ / kWidth; group < end && rivals_[group].bound >= best.entry.iou; ++group) {
      const Rivals& rivals = rivals_[group];
      const V overlap = iou(prior, rivals.boxes);
      const Lanes earlier = lanes_of(overlap == best.entry.iou) & lanes_of(rivals.indices < best_index);
      for_each_lane(lanes_of(overlap > best.entry.iou) | earlier, [&](int lane) {
        if (overlap[lane] < best.entry.iou || (overlap[lane] == best.entry.iou && rivals.indices[lane] > best_index))
          return;
        best.place = group * kWidth + lane, best.entry.iou = overlap[lane], best_index = rivals.indices[lane];
      });
    }
    return best;
  }

  const PriorGroups<T>& priors_;
  const T least_iou_;
  std::vector<Claimant<T>*> line_;  // a settled box has an IoU of 0
  int64_t first_ = 0;               // all boxes before this place are settled
  std::vector<Link> chain_;
  Buffer<Rivals> rivals_;
  Buffer<Lanes> taken_, used_up_;  // the priors of each group, and the groups of each block
};

}  // namespace ssd::SSD_ISA
