// Soft-NMS. Each group's candidates lie in whole vectors, which a pick decays and searches in one pass. A heap of the
// groups' best candidates gives the next pick.
#pragma once

#include <algorithm>

#include "core/decay.h"
#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/simd_math.h"
#include "cpu/sort.h"
#include "ops/detect.h"

namespace ssd::SSD_ISA {

template <class T>
class SoftSuppressor {
 public:
  struct Pick {
    Key<T> key;  // with the decayed score
    Box<T> box;
  };

  explicit SoftSuppressor(const Selection& selection)
      : decay_{selection.soft, splat<T>(selection.sigma), splat<T>(selection.iou_threshold)},
        score_threshold_(selection.score_threshold) {}

  // Makes up to `limit` picks, and returns how many. Unless the candidates are all that there are, they must come best
  // first, and it stops where a later one might be picked. `groups` is null if they are all one group.
  int64_t operator()(const Key<T>* keys, const Box<T>* boxes, const int32_t* groups, int32_t group_count, int64_t count,
                     bool are_all, int64_t limit) {
    arrange(keys, boxes, groups, groups ? group_count : 1, count);
    Pick* picks = picks_.reserve(min(count, limit));
    int64_t picked = 0;
    while (picked < limit && heap_size_ > 0) {
      std::pop_heap(heap_ + 0, heap_ + heap_size_);
      const Leader best = heap_[--heap_size_];
      // Decay raises a negative score, though never past 0.
      if (!are_all && (best.key > keys[count - 1] || score_of<T>(best.key) <= 0)) break;
      picks[picked++] = {best.key, boxes_[best.place]};
      take(best);
    }
    return picked;
  }

  const Pick* picks() const { return picks_; }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  // A group's best remaining candidate.
  struct Leader {
    Key<T> key;
    int64_t place, first_tile, end_tile;
    bool operator<(const Leader& other) const { return key > other.key; }
  };

  void arrange(const Key<T>* keys, const Box<T>* boxes, const int32_t* groups, int32_t group_count, int64_t count) {
    int64_t* ends = ends_.zeros(group_count);
    for (int64_t i = 0; i < count; ++i) ++ends[groups ? groups[i] : 0];
    int64_t size = 0;
    for (int32_t group = 0; group < group_count; ++group) {
      size += divide_up(std::exchange(ends[group], size), kWidth) * kWidth;
    }
    boxes_.zeros(size), ids_.reserve(size);
    std::fill_n(scores_.reserve(size), size, -kInfinity<T>);  // which stands for no candidate
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = ends[groups ? groups[i] : 0]++;
      boxes_[place] = boxes[i], scores_[place] = score_of<T>(keys[i]), ids_[place] = id_of(keys[i]);
    }

    tiles_.reserve(size / kWidth), heap_.reserve(group_count);
    heap_size_ = 0;
    for (int64_t group = 0, tile = 0; group < group_count; ++group) {
      const int64_t first_tile = tile;
      V highest = splat(-kInfinity<T>);
      for (; tile * kWidth < ends[group]; ++tile) {
        tiles_[tile] = measure(load_boxes(boxes_ + tile * kWidth));
        highest = max(highest, load(scores_ + tile * kWidth));
      }
      if (tile > first_tile) push_leader(first_tile, tile, reduce_max(highest));
    }
  }

  void take(const Leader& best) {
    const MeasuredBox<V> picked = splat_box(measure(boxes_[best.place]));
    const V none = splat(-kInfinity<T>), harmless = decay_.harmless_iou();
    scores_[best.place] = -kInfinity<T>;
    V highest = none;
    for (int64_t tile = best.first_tile; tile < best.end_tile; ++tile) {
      V scores = load(scores_ + tile * kWidth);
      const V overlap = iou(tiles_[tile], picked);
      if (const auto harmed = overlap > harmless; lanes_of(harmed)) {
        scores = harmed ? scores * decay_.factor(overlap) : scores;
        scores = scores > score_threshold_ ? scores : none;
        store(scores_ + tile * kWidth, scores);
      }
      highest = max(highest, scores);
    }
    push_leader(best.first_tile, best.end_tile, reduce_max(highest));
  }

  void push_leader(int64_t first_tile, int64_t end_tile, T score) {
    if (score == -kInfinity<T>) return;
    int64_t best = -1;
    for (int64_t first = first_tile * kWidth; first < end_tile * kWidth; first += kWidth) {
      for_each_lane(lanes_of(load(scores_ + first) == score), [&](int lane) {
        if (best < 0 || ids_[first + lane] < ids_[best]) best = first + lane;
      });
    }
    heap_[heap_size_++] = {key_of<Key<T>>(rank_of<T>(splat(score))[0], ids_[best]), best, first_tile, end_tile};
    std::push_heap(heap_ + 0, heap_ + heap_size_);
  }

  const Decay<V> decay_;
  const T score_threshold_;
  Buffer<int64_t> ends_;
  // Group by group:
  Buffer<Box<T>> boxes_;
  Buffer<MeasuredBox<V>> tiles_;
  Buffer<T> scores_;
  Buffer<uint32_t> ids_;

  Buffer<Leader> heap_;
  int64_t heap_size_ = 0;
  Buffer<Pick> picks_;
};

}  // namespace ssd::SSD_ISA
