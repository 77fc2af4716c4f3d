// Tables that compare one box with 32 others in a few instructions. The others are the lanes of a warp, and make up a
// word of the table. A query gives a bit for each that is a suspect: one that might overlap the box by more than the
// threshold. Sieves only skip work, since every suspect then gets the exact test.
#pragma once

#include "core/outline.h"
#include "cuda/collectives.h"
#include "cuda/storage.h"

namespace ssd::cuda {

constexpr int kSides = 4;

// The part of a box that must meet that of any rival: x1, y1, -x2 and -y2 of its Outline. Two cores meet if each side
// of one is at most the negated opposite side of the other. Rounding to float keeps that true.
struct alignas(16) Core {
  float sides[kSides];

  SSD_DEVICE float limit(int side) const { return -sides[side ^ 2]; }
};

// `corners_of` a measured box are all 0 if it is unusable. Its IoU with anything is then 0 or NaN.
template <class Real>
SSD_DEVICE Quad<Real> corners_of(const MeasuredBox<Real>& box) {
  return {box.x1, box.y1, box.x2, box.y2};
}

template <class Real>
SSD_DEVICE MeasuredBox<Real> with_area(const Quad<Real> corners) {
  return {corners.a, corners.b, corners.c, corners.d, (corners.c - corners.a) * (corners.d - corners.b)};
}

template <class Real>
SSD_DEVICE Core core_of(const MeasuredBox<Real>& box, Real threshold) {
  const Outline<Real> outline(box, threshold);
  const Real away = outline.width > 0 ? 0 : INFINITY;  // an unusable box meets nothing
  return {{float(away + outline.x1), float(away + outline.y1), float(away - outline.x2), float(away - outline.y2)}};
}

// Sifts by place. Each side's range is cut into bins at the sides of 32 sample boxes, so neither the unit nor an
// outlier matters. An entry holds the members whose side is in that bin or a lower one.
template <int kWords>
class PlaceSieve {
 public:
  // A box's entry for each side, in the row of the cuts.
  struct Query {
    const unsigned* entries[kSides];
  };

  // The whole block calls this, and each of its warps must hold the same samples. A barrier must follow. A sieve of
  // one word takes the samples as its members.
  SSD_DEVICE void lay_out(const Core sample) {
#pragma unroll 1
    for (int lane = warp_index(); lane < kWarp; lane += warp_count()) {
      const unsigned winning_ties = (2u << lane) - 1;
      int bins[kSides];
      unsigned members[kSides];
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const float own = sample.sides[side], cut = from_lane(own, lane);
        members[side] = ballot(own < cut) | (ballot(own == cut) & winning_ties);
        bins[side] = __popc(members[side]) - 1;
      }
      if (lane_index() != lane) continue;
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        rows_[0][side][bins[side]] = __float_as_uint(sample.sides[side]);
        if (kWords == 1) rows_[1][side][bins[side]] = members[side];
      }
    }
  }

  // One warp adds its word.
  SSD_DEVICE void add(int word, const Core core) {
    const int lane = lane_index();
    auto& row = rows_[1 + word];
#pragma unroll
    for (int side = 0; side < kSides; ++side) row[side][lane] = 0;
    __syncwarp();
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      atomicOr(find(rows_[0][side], core.sides[side]) + (1 + word) * kRow, 1u << lane);
    }
    __syncwarp();
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      unsigned members = row[side][lane];
#pragma unroll
      for (int step = 1; step < kWarp; step *= 2) members |= __shfl_up_sync(kAllLanes, members, step);
      row[side][lane] = members;
    }
  }

  // Stands in where no query is needed. The compiler then knows that entries are in shared memory, and keeps them
  // short.
  SSD_DEVICE Query blank_query() const { return {{rows_[0][0], rows_[0][1], rows_[0][2], rows_[0][3]}}; }

  SSD_DEVICE Query query(const Core core) const {
    Query result;
#pragma unroll
    for (int side = 0; side < kSides; ++side) result.entries[side] = find(rows_[0][side], core.limit(side));
    return result;
  }

  static SSD_DEVICE unsigned suspects(const Query& query, int word) {
    unsigned bits = kAllLanes;
#pragma unroll
    for (const unsigned* entry : query.entries) bits &= entry[(1 + word) * kRow];
    return bits;
  }

 private:
  static constexpr int kRow = kSides * kWarp;

  template <class Entry>
  static SSD_DEVICE Entry* find(Entry* cut, float value) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) cut = __uint_as_float(cut[step]) <= value ? cut + step : cut;
    return cut;
  }

  // First the cuts at which the bins start, though the lowest bin has no end. Then the members of each word.
  unsigned rows_[1 + kWords][kSides][kWarp];
};

// Sifts by the low bits of a group's number, so it is exact for numbers below kExactGroups.
template <int kWords>
class GroupSieve {
 public:
  static constexpr int kExactGroups = kWarp * kWarp;

  // One warp adds its word.
  SSD_DEVICE void add(int word, unsigned group) {
    members_[word][0][lane_index()] = members_[word][1][lane_index()] = 0;
    __syncwarp();
    members_[word][0][low_digit(group)] = __match_any_sync(kAllLanes, low_digit(group));
    members_[word][1][high_digit(group)] = __match_any_sync(kAllLanes, high_digit(group));
  }

  SSD_DEVICE unsigned suspects(unsigned group, int word) const {
    return members_[word][0][low_digit(group)] & members_[word][1][high_digit(group)];
  }

 private:
  static SSD_DEVICE unsigned low_digit(unsigned group) { return group % kWarp; }
  static SSD_DEVICE unsigned high_digit(unsigned group) { return group / kWarp % kWarp; }

  unsigned members_[kWords][2][kWarp];
};

}  // namespace ssd::cuda
