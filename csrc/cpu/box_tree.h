// A static tree over boxes, in which a kept box strikes out those that it overlaps by more than a threshold.
//
// A leaf is one vector of boxes, neighbours in size and along a Hilbert curve. A node holds one child in each lane,
// with bounds that rule a child out by place or by size. Only speed depends on that order: every verdict is the exact
// IoU.
#pragma once

#include "core/outline.h"
#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/simd_math.h"
#include "cpu/sort.h"

namespace ssd::SSD_ISA {

template <class T>
class BoxTree {
 public:
  // Greedy NMS over boxes that come best first. Sets keep[i] to 0 or 1.
  void suppress(const Box<T>* boxes, int32_t count, T threshold, uint8_t* keep) {
    threshold_ = threshold;
    int64_t* keys = keys_.reserve(count);
    int32_t usable = 0;
    for (int32_t i = 0; i < count; ++i) {
      keys[usable] = i;
      keep[i] = !is_usable(boxes[i]);
      usable += !keep[i];
    }
    if (usable == 0) return;
    order_by_place(boxes, keys, usable);
    build(boxes, keys, usable);
    if (usable >= kCachedBoxes) keep_loners(keys, usable, keep);
    int32_t* slots = slots_.reserve(count);
    for (int32_t slot = 0; slot < usable; ++slot) slots[id_of(keys[slot])] = slot;

    for (int32_t i = 0; i < count; ++i) {
      if (keep[i]) continue;
      const uint32_t slot = slots[i];
      if (!(alive_[slot / kWidth] >> slot % kWidth & 1)) continue;
      keep[i] = 1;
      search(boxes[i], [&](int32_t leaf, Lanes rivals) { alive_[leaf] &= ~rivals; });
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kBounds = 8;
  static constexpr int kMaxLevels = 32;
  static constexpr int kCachedBoxes = (1 << 20) / sizeof(MeasuredBox<T>);  // about what a core's own cache holds

  // For each child, the least of each of its boxes' traits.
  struct Node {
    V least[kBounds];
  };

  static SSD_SHARED Box<V> gather(const Box<T>* boxes, const int64_t* keys, int32_t first, int32_t count) {
    int32_t rows[kWidth];
    for (int lane = 0; lane < kWidth; ++lane) rows[lane] = id_of(keys[min(first + lane, count - 1)]);
    return Matrix<T>(boxes, std::numeric_limits<int32_t>::max()).gather_boxes(rows);
  }

  static SSD_SHARED IntVec<T> hilbert_index(IntVec<T> x, IntVec<T> y, int levels) {
    IntVec<T> index = {};
    for (int level = levels - 1; level >= 0; --level) {
      const IntVec<T> right = -(x >> level & 1), up = -(y >> level & 1);
      index = index << 2 | ((right & 3) ^ (up & 1));
      const IntVec<T> turn = ((x ^ y) ^ right) & ~up;  // swap the axes, mirrored on the right
      x ^= turn, y ^= turn;
    }
    return index;
  }

  // 0 for lengths under 2, then one more for each doubling, up to 31.
  static SSD_SHARED IntVec<T> size_band(V length) {
    constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
    return ((IntVec<T>)min(max(length, splat<T>(1)), splat<T>(0x1p31)) - (IntVec<T>)splat<T>(1)) >> kFractionBits;
  }

  // Sorts by size band, then along the curve. Boxes that crowd one cell, as outliers make them, get a curve of their
  // own.
  void order_by_place(const Box<T>* boxes, int64_t* keys, int32_t count) {
    if (count <= kWidth) return;
    // Quarters, so that no difference overflows.
    const auto centre = [](V low, V high) { return T(0.25) * low + T(0.25) * high; };
    Box<V>* tiles = tiles_.reserve(divide_up(count, kWidth));
    Box<V> hull = {splat(kInfinity<T>), splat(kInfinity<T>), splat(-kInfinity<T>), splat(-kInfinity<T>)};
    V shortest = splat(kInfinity<T>);
    for (int32_t first = 0; first < count; first += kWidth) {
      const Box<V> tile = tiles[first / kWidth] = gather(boxes, keys, first, count);
      const V x = centre(tile.x1, tile.x2), y = centre(tile.y1, tile.y2);
      hull = {min(hull.x1, x), min(hull.y1, y), max(hull.x2, x), max(hull.y2, y)};
      shortest = min(shortest, min(tile.x2 - tile.x1, tile.y2 - tile.y1));
    }
    const T left = reduce_min(hull.x1), top = reduce_min(hull.y1);
    // Boxes around one centre have no extent to speak of, and differ by size alone.
    const T extent = max(max(reduce_max(hull.x2) - left, reduce_max(hull.y2) - top), reduce_min(shortest) / 4);

    const int levels = min((32 - __builtin_clz(count)) / 2 + 2, 10);
    const T cells = 1 << levels, cells_per_unit = cells / extent;
    // Sizes matter only once they reach the distance that a leaf spans anyway.
    const T leaves_per_unit = std::sqrt(static_cast<T>(count) / kWidth) / extent;
    const auto cell = [&](V distance) {
      return __builtin_convertvector(min(max(distance * cells_per_unit, V{}), splat(cells - 1)), IntVec<T>);
    };
    for (int32_t first = 0; first < count; first += kWidth) {
      const Box<V>& tile = tiles[first / kWidth];
      const IntVec<T> bands =
          size_band((tile.x2 - tile.x1) * leaves_per_unit) << 5 | size_band((tile.y2 - tile.y1) * leaves_per_unit);
      const IntVec<T> codes = bands << 2 * levels | hilbert_index(cell(centre(tile.x1, tile.x2) - left),
                                                                  cell(centre(tile.y1, tile.y2) - top), levels);
      for (int lane = 0, end = min(kWidth, count - first); lane < end; ++lane) {
        keys[first + lane] = int64_t{codes[lane]} << 32 | id_of(keys[first + lane]);
      }
    }
    sort_keys(keys, count);

    constexpr int kCrowd = 8 * kWidth;
    for (int32_t begin = 0; begin + kCrowd < count; begin += kWidth) {
      const int64_t code = keys[begin] >> 32;
      if (keys[begin + kCrowd] >> 32 != code) continue;
      int32_t end = begin + kCrowd;
      while (end < count && keys[end] >> 32 == code) ++end;
      if (end - begin < count) order_by_place(boxes, keys + begin, end - begin);
      begin = (end - 1) / kWidth * kWidth;
    }
  }

  void build(const Box<T>* boxes, const int64_t* keys, int32_t count) {
    const int32_t leaf_count = divide_up(count, kWidth);
    int32_t node_count = 0;
    levels_ = 0;
    for (int32_t children = leaf_count; levels_ == 0 || children > 1; node_count += children) {
      level_starts_[levels_++] = node_count;
      children = divide_up(children, kWidth);
    }
    level_starts_[levels_] = node_count;
    Node* nodes = nodes_.reserve(node_count);
    // NaN passes no test, and min() with it as the first argument ignores it.
    std::fill_n(nodes->least, kBounds, splat(std::numeric_limits<T>::quiet_NaN()));
    std::fill_n(nodes + 1, node_count - 1, nodes[0]);
    const auto adopt = [&](int level, int32_t child, const Node& traits) {
      Node& parent = nodes[level_starts_[level] + child / kWidth];
      for (int bound = 0; bound < kBounds; ++bound) {
        parent.least[bound][child % kWidth] = reduce_min(min(traits.least[bound], splat(kInfinity<T>)));
      }
    };

    leaves_.reserve(leaf_count), alive_.reserve(leaf_count);
    for (int32_t leaf = 0; leaf < leaf_count; ++leaf) {
      const Box<V> tile = gather(boxes, keys, leaf * kWidth, count);
      leaves_[leaf] = measure(tile);
      alive_[leaf] = ~Lanes{0};
      const Outline<V> o(tile, threshold_);
      adopt(0, leaf, {o.x1, o.y1, -o.x2, -o.y2, o.width, o.height, -o.width, -o.height});
    }
    for (int level = 1; level < levels_; ++level) {
      const int32_t first = level_starts_[level - 1];
      for (int32_t child = 0; first + child < level_starts_[level]; ++child) adopt(level, child, nodes[first + child]);
    }
    frontier_.reserve(2 * (leaf_count + kWidth));
    frontier_size_ = leaf_count + kWidth;
  }

  // Searches in score order jump about, and miss the cache in a large tree. But a box without any rival is kept
  // whenever its turn comes, so those are found first, in the tree's own order. That ends where too many searches are
  // in vain.
  void keep_loners(const int64_t* keys, int32_t count, uint8_t* keep) {
    constexpr int kHeadStart = 1024;
    int64_t credit = kHeadStart;  // in leaves tested
    for (int32_t slot = 0; slot < count && credit > 0; ++slot) {
      const MeasuredBox<T> box = box_in_lane(leaves_[slot / kWidth], slot % kWidth);
      Lanes rivals = 0;
      const int64_t leaves = search({box.x1, box.y1, box.x2, box.y2}, [&](int32_t leaf, Lanes lanes) {
        rivals |= lanes & ~(Lanes{leaf == slot / kWidth} << slot % kWidth);
      });
      keep[id_of(keys[slot])] = !rivals;
      credit += rivals ? -2 * leaves : leaves;
    }
  }

  // Calls visit(leaf, the lanes that the box overlaps too much) for the leaves that may have any, and counts those. It
  // goes level by level, so that the only hard branches are the ends of loops.
  template <class Visit>
  SSD_SHARED int64_t search(const Box<T>& box, const Visit& visit) {
    const Outline<T> o(box, threshold_);
    const V limits[kBounds] = {splat(o.x2),
                               splat(o.y2),
                               splat(-o.x1),
                               splat(-o.y1),
                               splat(o.width / o.ratio),
                               splat(o.height / o.ratio),
                               splat(-o.width * o.ratio),
                               splat(-o.height * o.ratio)};
    int32_t *current = frontier_, *next = current + frontier_size_, *end = current;
    *end++ = 0;
    for (int level = levels_ - 1; level >= 0; --level) {
      const Node* nodes = nodes_ + level_starts_[level];
      int32_t* next_end = next;
      for (const int32_t* index = current; index != end; ++index) {
        const Lanes children = all_at_most<kBounds>(nodes[*index].least, limits);
        next_end = append(next_end, lane_numbers<Int<T>>() + *index * kWidth, children);
      }
      std::swap(current, next), end = next_end;
    }
    const MeasuredBox<V> winner = splat_box(measure(box));
    const V threshold = splat(threshold_);
    for (const int32_t* leaf = current; leaf != end; ++leaf) {
      visit(*leaf, lanes_of(iou(leaves_[*leaf], winner) > threshold));
    }
    return end - current;
  }

  T threshold_;
  int levels_;
  int32_t level_starts_[kMaxLevels];  // from the leaves' parents up to the root
  int32_t frontier_size_;
  Buffer<int64_t> keys_;
  Buffer<Box<V>> tiles_;
  Buffer<int32_t> slots_, frontier_;
  Buffer<MeasuredBox<V>> leaves_;
  Buffer<Lanes> alive_;
  Buffer<Node> nodes_;
};

}  // namespace ssd::SSD_ISA
