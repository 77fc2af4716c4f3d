// Finds one image's hardest negatives without sorting: bisection on the loss's bits, each step a vector count.
#pragma once

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/sort.h"
#include "ops/match.h"
#include "ops/mine_hard_negatives.h"

namespace ssd::SSD_ISA {

struct PriorKinds {
  Lanes positive, background;
};

// Of the tile that starts at prior `first`.
template <class T>
SSD_SHARED PriorKinds kinds_of(const int64_t* matches, int64_t first, int64_t count) {
  PriorKinds kinds = {0, 0};
  if (first + kLanes<T> <= count) {
    for (int lane = 0; lane < kLanes<T>; lane += kLanes<int64_t>) {
      const Vec<int64_t> part = load(matches + first + lane);
      kinds.positive |= lanes_of(part >= 0) << lane, kinds.background |= lanes_of(part == kBackground) << lane;
    }
  } else {
    for (int lane = 0; first + lane < count; ++lane) {
      const int64_t match = matches[first + lane];
      kinds.positive |= (match >= 0) << lane, kinds.background |= (match == kBackground) << lane;
    }
  }
  return kinds;
}

template <class T>
class Miner {
 public:
  // Calls choose(prior) for each mined prior, in rising order.
  template <class Choose>
  void mine(const Matrix<T>& loss, const int64_t* matches, const Quota& quota, Choose&& choose) {
    const int64_t count = loss.rows(), tiles = divide_up(count, kLanes<T>);
    IntVec<T>* ranks = ranks_.reserve(tiles);
    int64_t positives = 0, background = 0;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const PriorKinds kinds = kinds_of<T>(matches, tile * kLanes<T>, count);
      positives += __builtin_popcount(kinds.positive), background += __builtin_popcount(kinds.background);
      const Vec<T> values = loss.load_column(tile * kLanes<T>);
      const IntVec<T> rank = values == values ? rank_of<T>(values) : splat(kFirst);
      ranks[tile] = mask_of<T>(kinds.background) ? rank : splat(kNever);
    }
    const int64_t wanted = quota.negatives(positives, background);
    if (wanted == 0) return;

    const Cut cut = find_cut(tiles, wanted);
    int64_t ties_left = wanted - cut.surely_chosen;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for_each_lane(lanes_of(ranks[tile] <= cut.rank), [&](int lane) {
        if (ranks[tile][lane] < cut.rank || ties_left-- > 0) choose(tile * kLanes<T> + lane);
      });
    }
  }

 private:
  using Rank = Int<T>;
  static constexpr Rank kFirst = std::numeric_limits<Rank>::min(), kNever = std::numeric_limits<Rank>::max();

  // All ranks below `rank` are chosen, and enough of those equal to it are there to make up the number.
  struct Cut {
    Rank rank;
    int64_t surely_chosen;
  };

  Cut find_cut(int64_t tiles, int64_t wanted) {
    // Once few ranks are still in question, they are copied out so that later steps are short.
    const IntVec<T>* ranks = ranks_;
    Rank low = kFirst, high = kNever - 1;
    int64_t below_low = 0, up_to_high = tiles * kLanes<T>, dropped = 0;
    while (low < high) {
      const Rank middle = (low >> 1) + (high >> 1) + (low & high & 1);
      IntVec<T> counts = {};
      for (int64_t tile = 0; tile < tiles; ++tile) counts -= ranks[tile] <= middle;
      const int64_t up_to_middle = dropped + reduce_sum(counts);
      if (up_to_middle == wanted) return {middle + 1, wanted};
      if (up_to_middle < wanted) {
        low = middle + 1, below_low = up_to_middle;
      } else {
        high = middle, up_to_high = up_to_middle;
      }
      if (ranks == ranks_ && tiles > 16 && 8 * (up_to_high - below_low) < tiles * kLanes<T>) {
        Rank *const begin = open_.reserve(up_to_high - below_low + kLanes<T>), *end = begin;
        for (int64_t tile = 0; tile < tiles; ++tile) {
          end = append(end, ranks[tile], lanes_of(ranks[tile] >= low) & lanes_of(ranks[tile] <= high));
        }
        store(end, splat(kNever));
        ranks = reinterpret_cast<const IntVec<T>*>(begin), tiles = divide_up(end - begin, kLanes<T>),
        dropped = below_low;
      }
    }
    return {low, below_low};
  }

  Buffer<IntVec<T>> ranks_;
  Buffer<Rank> open_;
};

}  // namespace ssd::SSD_ISA
