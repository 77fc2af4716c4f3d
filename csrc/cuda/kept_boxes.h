// The boxes that NMS has kept so far. Once there are many, a hash table finds those near a candidate.
//
// Along each axis, a box of size in [2^level, 2^(level + 1)) belongs to the cell, 2^(level + 1) long, in which it
// starts. A bucket chains the boxes of one group, two levels and two cells. The table only narrows the search: every
// box that it yields gets the exact test, so neither collisions nor the order of a chain affect the result.
#pragma once

#include "cuda/suppression.h"

namespace ssd::cuda {

// Up to this many boxes, testing them all is quicker than the table.
constexpr int kFewKept = 1024;

// The least and greatest level in use along one axis. Both grow from -1, as the buckets do.
struct LevelRange {
  static constexpr int kBias = 2048;  // above any exponent of a double
  int below_bias, above_minus_bias;

  SSD_DEVICE int least() const { return kBias - below_bias; }
  SSD_DEVICE int greatest() const { return above_minus_bias - kBias; }
  SSD_DEVICE void include(int level) {
    if (level < least()) atomicMax(&below_bias, kBias - level);
    if (level > greatest()) atomicMax(&above_minus_bias, level + kBias);
  }
};

template <class Real>
SSD_DEVICE int64_t cell_at(Real coordinate, int level) {
  const Real far = 0x1p60;  // a box of this level cannot start so far out
  return static_cast<int64_t>(std::floor(lesser(far, greater(-far, std::ldexp(coordinate, -level - 1)))));
}

SSD_DEVICE uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

SSD_DEVICE uint64_t mix_cell(uint64_t hash, int level, int64_t cell) { return mix(mix(hash, level), cell); }

// The cells along one axis in which a candidate's rivals can start, numbered through all levels.
template <class Real>
class Reach {
 public:
  SSD_DEVICE Reach(Real start, Real end, Real share, const LevelRange& levels) {
    const Real size = end - start, overlap = share * size;
    ends_after_ = start + overlap, starts_before_ = end - overlap;
    first_level_ = greater(levels.least(), std::ilogb(overlap));
    last_level_ = share > 0 ? lesser(levels.greatest(), std::ilogb(size / share)) : levels.greatest();
  }

  // Saturates at a number too great to be worth visiting.
  SSD_DEVICE int cell_count() const {
    int64_t count = 0;
    for (int level = first_level_; level <= last_level_; ++level)
      count = lesser<int64_t>(count + cells(level), 1 << 26);
    return count;
  }

  SSD_DEVICE uint64_t mix_nth_cell(uint64_t hash, int n) const {
    int level = first_level_;
    for (int64_t count; n >= (count = cells(level)); ++level) n -= count;
    return mix_cell(hash, level, first_cell(level) + n);
  }

 private:
  SSD_DEVICE int64_t first_cell(int level) const { return cell_at(ends_after_, level) - 1; }
  SSD_DEVICE int64_t cells(int level) const {
    return greater<int64_t>(cell_at(starts_before_, level) - first_cell(level) + 1, 0);
  }

  Real ends_after_, starts_before_;
  int first_level_, last_level_;
};

template <class Real>
struct KeptBoxes {
  BoxList<Real> list;
  int* next;   // for each box, the one after it in its chain, or -1
  int* table;  // the first box of each bucket, then a LevelRange for x and one for y
  int capacity;
  int buckets;  // a power of two, or 0 for no table

  template <class Take>
  void allocate(Take take, int64_t images, int64_t most_kept, bool grouped) {
    capacity = most_kept;
    buckets = most_kept > kFewKept ? doubled_to(most_kept, kFewKept, 1 << 26) : 0;
    take(list.boxes, images * capacity);
    if (grouped) take(list.groups, images * capacity);
    take(next, buckets ? images * capacity : 0);
    take(table, images * table_size());
  }

  SSD_DEVICE KeptBoxes of_image(int64_t image) const {
    return {list.from(image * capacity), buckets ? next + image * capacity : next, table + image * table_size(),
            capacity, buckets};
  }

  // Shared among `threads` threads, of which this is number `thread`.
  SSD_DEVICE void clear(int thread, int threads) const {
    for (int i = thread; i < table_size(); i += threads) table[i] = -1;
  }

  // Many threads may add at once, but not while any searches.
  SSD_DEVICE void add(int place, const Box<Real>& box, int64_t group) const {
    list.set(place, box, group);
    if (!buckets || !is_usable(box)) return;
    const int x_level = std::ilogb(box.x2 - box.x1), y_level = std::ilogb(box.y2 - box.y1);
    levels()[0].include(x_level);
    levels()[1].include(y_level);
    const uint64_t column = mix_cell(mix(0, group), x_level, cell_at(box.x1, x_level));
    next[place] = atomicExch(&bucket(mix_cell(column, y_level, cell_at(box.y1, y_level))), place);
  }

  // One thread asks whether any of the boxes in [first, end) suppresses the candidate.
  SSD_DEVICE bool suppresses(const Candidate<Real>& candidate, int first, int end) const {
    constexpr int kInFlight = 8;
    for (int start = first; start < end && !candidate.immune; start += kInFlight) {
      unsigned suspects = 0;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) suspects |= candidate.may_lose_to(list.box(lesser(start + k, end - 1))) << k;
      for (; suspects; suspects &= suspects - 1) {
        if (candidate.loses_to(list, lesser(start + __ffs(suspects) - 1, end - 1))) return true;
      }
    }
    return false;
  }

  // One warp asks whether any of the `count` boxes added so far suppresses the candidate.
  SSD_DEVICE bool warp_suppresses(const Candidate<Real>& candidate, int count) const {
    if (count > kFewKept && !candidate.immune) {
      const Search search = search_table(candidate, count);
      if (ballot(search == Search::found)) return true;
      if (!ballot(search == Search::abandoned)) return false;
    }
    return warp_find_rivals(candidate, list, count, [](int, unsigned) { return true; });
  }

 private:
  enum class Search { found, not_found, abandoned };

  SSD_SHARED int table_size() const { return buckets ? buckets + 2 * sizeof(LevelRange) / sizeof(int) : 0; }
  SSD_DEVICE LevelRange* levels() const { return reinterpret_cast<LevelRange*>(table + buckets); }
  SSD_DEVICE int& bucket(uint64_t hash) const { return table[hash & (buckets - 1)]; }

  // Each lane walks some of the chains. It gives up where testing every box would be about as quick.
  SSD_DEVICE Search search_table(const Candidate<Real>& candidate, int count) const {
    constexpr int kTestsPerCell = 16, kTestsPerLink = 128;
    const Reach<Real> x(candidate.box.x1, candidate.box.x2, candidate.share, levels()[0]);
    const Reach<Real> y(candidate.box.y1, candidate.box.y2, candidate.share, levels()[1]);
    const int columns = x.cell_count(), rows = y.cell_count();
    if (static_cast<int64_t>(columns) * rows > count / kTestsPerCell) return Search::abandoned;
    int links_left = count / kTestsPerLink;
    for (int cell = lane_index(); cell < columns * rows; cell += kWarp) {
      const uint64_t column = x.mix_nth_cell(mix(0, candidate.group), cell % columns);
      for (int i = bucket(y.mix_nth_cell(column, cell / columns)); i >= 0; i = next[i]) {
        if (candidate.may_lose_to(list.box(i)) && candidate.loses_to(list, i)) return Search::found;
        if (--links_left < 0) return Search::abandoned;
      }
    }
    return Search::not_found;
  }
};

}  // namespace ssd::cuda
