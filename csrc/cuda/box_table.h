// A hash table that finds the kept boxes near a candidate, for when there are too many to sift.
//
// A length's level is its exponent. Along each axis, a box belongs to the cell in which it starts, among cells that are
// as long as its level allows a box to be. A bucket chains the boxes of one group, two levels and two cells. The table
// only narrows the search, so neither collisions nor the order of a chain affect the result.
#pragma once

#include <limits>

#include "core/box.h"
#include "cuda/grid.h"
#include "cuda/keys.h"

namespace ssd::cuda {

template <class Real>
struct Levels {
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kTop = 2 * (std::numeric_limits<Real>::max_exponent - 1);  // of the greatest finite length

  static SSD_DEVICE int of(Real length) {
    ValueBits<Real> bits;
    memcpy(&bits, &length, sizeof bits);
    return bits >> kFractionBits;
  }

  // The top level has a single cell, and so have coordinates too far out to count.
  static SSD_DEVICE int cell_at(Real coordinate, int level) {
    const ValueBits<Real> bits = static_cast<ValueBits<Real>>(kTop - level) << kFractionBits;
    Real scale;
    memcpy(&scale, &bits, sizeof scale);
    return std::floor(std::fmin(std::fmax(coordinate * scale * Real(0.5), Real(-0x1p29)), Real(0x1p29)));
  }

  // Those in use along one axis. Both numbers grow from -1, as the buckets do.
  int below_top, greatest;

  SSD_DEVICE int least() const { return kTop - below_top; }
  SSD_DEVICE void include(int level) {
    if (level < least()) atomicMax(&below_top, kTop - level);
    if (level > greatest) atomicMax(&greatest, level);
  }
};

// Where along one axis a box's rivals can start. Each covers more than `share` of its length, and it of theirs.
template <class Real>
struct Reach {
  Real ends_after, starts_before;
  int first_level, levels;

  SSD_DEVICE Reach(Real start, Real end, Real share, const Levels<Real> in_use) {
    const Real length = end - start, overlap = share * length;
    ends_after = start + overlap, starts_before = end - overlap;
    first_level = greater(in_use.least(), Levels<Real>::of(overlap));
    levels = greater(lesser(in_use.greatest, Levels<Real>::of(length / share)) - first_level + 1, 0);
  }

  SSD_DEVICE int first_cell(int level) const { return Levels<Real>::cell_at(ends_after, level) - 1; }
  SSD_DEVICE int last_cell(int level) const { return Levels<Real>::cell_at(starts_before, level); }
};

SSD_DEVICE unsigned mix(unsigned hash, unsigned value) {
  hash = (hash ^ value) * 0x9e3779b1;
  return hash ^ hash >> 15;
}

enum class Search { not_found, found, abandoned };

// It holds the numbers of boxes, which their owner stores.
template <class Real>
struct BoxTable {
  int* next;   // for each box, the one after it in its chain, or -1
  int* heads;  // the first box of each bucket, then the Levels of x and of y
  int capacity;
  int buckets;  // a power of two, or 0 for no table

  template <class Take>
  void allocate(Take take, int64_t tables, int64_t boxes) {
    capacity = boxes;
    buckets = boxes ? doubled_to(2 * boxes, 1, 1 << 26) : 0;
    take(next, tables * capacity);
    take(heads, tables * size());
  }

  SSD_DEVICE BoxTable nth(int64_t n) const { return {next + n * capacity, heads + n * size(), capacity, buckets}; }

  // Shared among `threads` threads, of which this is number `thread`.
  SSD_DEVICE void clear(int thread, int threads) const {
#pragma unroll 1
    for (int i = thread; i < size(); i += threads) heads[i] = -1;
  }

  // Many threads may add at once, but not while any searches.
  SSD_DEVICE void add(int number, const MeasuredBox<Real>& box, unsigned group) const {
    using L = Levels<Real>;
    if (box.x2 == box.x1) return;
    const int x_level = L::of(box.x2 - box.x1), y_level = L::of(box.y2 - box.y1);
    levels()[0].include(x_level);
    levels()[1].include(y_level);
    const unsigned column = mix(mix_levels(group, x_level, y_level), L::cell_at(box.x1, x_level));
    next[number] = atomicExch(&head(column, L::cell_at(box.y1, y_level)), number);
  }

  // Looks for a box of which `is_rival(number)` holds. `parts` threads share one search, by pairs of levels. Each gives
  // up after `steps` cells and boxes.
  template <class IsRival>
  SSD_DEVICE Search search(const MeasuredBox<Real>& box, unsigned group, Real threshold, int part, int parts, int steps,
                           IsRival is_rival) const {
    if (box.x2 == box.x1) return Search::not_found;
    // A little below the threshold to allow for rounding, and 0 where underflow could upset that bound.
    const Real share = threshold > Real(1e-6) && box.area > Real(1e-20) ? threshold * Real(0.999) : 0;
    const Reach<Real> x(box.x1, box.x2, share, levels()[0]), y(box.y1, box.y2, share, levels()[1]);
    for (unsigned pair = part; pair < x.levels * y.levels; pair += parts) {
      const int x_level = x.first_level + pair % x.levels, y_level = y.first_level + pair / x.levels;
      const int first_row = y.first_cell(y_level), last_row = y.last_cell(y_level), last_column = x.last_cell(x_level);
      const unsigned layer = mix_levels(group, x_level, y_level);
      if (--steps < 0) return Search::abandoned;
      for (int column = x.first_cell(x_level); column <= last_column && first_row <= last_row; ++column) {
        for (int row = first_row; row <= last_row; ++row) {
          for (int number = head(mix(layer, column), row);; number = next[number]) {
            if (--steps < 0) return Search::abandoned;
            if (number < 0) break;
            if (is_rival(number)) return Search::found;
          }
        }
      }
    }
    return Search::not_found;
  }

 private:
  SSD_SHARED int size() const { return buckets ? buckets + 2 * sizeof(Levels<Real>) / sizeof(int) : 0; }
  SSD_DEVICE Levels<Real>* levels() const { return reinterpret_cast<Levels<Real>*>(heads + buckets); }
  // The rows of a column have neighbouring buckets, which share a line of the cache.
  SSD_DEVICE int& head(unsigned column, int row) const { return heads[(column + row) & (buckets - 1)]; }
  static SSD_DEVICE unsigned mix_levels(unsigned group, int x, int y) { return mix(mix(0, group), x << 16 | y); }
};

}  // namespace ssd::cuda
