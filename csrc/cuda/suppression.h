// Greedy NMS within a batch of candidates in score order, for nms and detect. A candidate's rivals are the better
// ones that overlap it too much. It is kept exactly when none of its rivals is.
#pragma once

#include "cuda/collectives.h"
#include "cuda/storage.h"

namespace ssd::cuda {

template <class Real>
struct BoxList {
  Quad<Real>* boxes;
  int64_t* groups;  // null if all boxes are one group

  SSD_DEVICE Box<Real> box(int i) const {
    const Quad<Real> four = boxes[i];
    return {four.a, four.b, four.c, four.d};
  }
  SSD_DEVICE int64_t group(int i) const { return groups ? groups[i] : 0; }
  SSD_DEVICE void set(int i, const Box<Real>& box, int64_t group) const {
    boxes[i] = {box.x1, box.y1, box.x2, box.y2};
    if (groups) groups[i] = group;
  }
  SSD_DEVICE BoxList from(int64_t first) const { return {boxes + first, groups ? groups + first : nullptr}; }
};

template <class Real>
struct Candidate {
  MeasuredBox<Real> box;
  int64_t group;
  Real threshold;
  // A rival covers more than this share of the box's area, and so of its width and of its height. It is a little
  // below the threshold to allow for rounding, and 0 where underflow could upset that bound.
  Real share;
  bool immune;  // no box can be its rival

  SSD_DEVICE Candidate(const Box<Real>& corners, int64_t group, Real iou_threshold)
      : box(measure(corners)),
        group(group),
        threshold(iou_threshold),
        share(threshold > Real(1e-6) && box.area > Real(1e-20) ? threshold * Real(0.999) : 0),
        immune(threshold >= 1 || !is_usable(corners)) {}

  // Every rival passes this test, which takes half the instructions of `intersection`.
  SSD_DEVICE bool may_lose_to(const Box<Real>& other) const {
    const Real width = std::fmin(box.x2, other.x2) - std::fmax(box.x1, other.x1);
    const Real height = std::fmin(box.y2, other.y2) - std::fmax(box.y1, other.y1);
    return std::fmax(width, Real{0}) * height > share * box.area;
  }
  SSD_DEVICE bool loses_to(const BoxList<Real>& list, int i) const {
    return list.group(i) == group && iou(box, measure(list.box(i))) > threshold;
  }
};

// One warp looks for rivals among the first `count` of a list, 32 to a word, and calls `found(word, bits)` for each
// word that has any until that returns true. Returns whether it did.
template <class Real, class Found>
SSD_DEVICE bool warp_find_rivals(const Candidate<Real>& candidate, const BoxList<Real>& list, int count, Found found) {
  constexpr int kWordsInFlight = 4;
  if (candidate.immune) return false;
  for (int first = 0; first < count; first += kWordsInFlight * kWarp) {
    unsigned suspects = 0;
#pragma unroll
    for (int k = 0; k < kWordsInFlight; ++k) {
      suspects |= candidate.may_lose_to(list.box(lesser(first + k * kWarp + lane_index(), count - 1))) << k;
    }
    for (int start = first; ballot(suspects != 0); start += kWarp, suspects >>= 1) {
      const int i = start + lane_index();
      const unsigned bits = ballot((suspects & 1) && i < count && candidate.loses_to(list, i));
      if (bits && found(start / kWarp, bits)) return true;
    }
  }
  return false;
}

// A word's number must fit in a byte.
constexpr int kMaxBatch = 256 * kWarp;

// In place of a length: the candidate was suppressed, or ruled out, before its batch was resolved.
constexpr int kEliminated = -1;

// The words in which one candidate has rivals, in rising order.
struct RivalWords {
  uint8_t* words;
  unsigned* bits;
};

// One warp lists the rivals of the batch's candidate `i`. Returns the list's length.
template <class Real>
SSD_DEVICE int warp_list_rivals(const Candidate<Real>& candidate, const BoxList<Real>& batch, int i, RivalWords out) {
  int length = 0;
  warp_find_rivals(candidate, batch, i, [&](int word, unsigned bits) {
    if (lane_index() == 0) out.words[length] = word, out.bits[length] = bits;
    ++length;
    return false;
  });
  return length;
}

struct Fates {
  unsigned kept[kMaxBatch / kWarp], open[kMaxBatch / kWarp];
};

// Tells each thread whether the batch's candidate `first + thread_index()` is kept. Earlier calls must have covered
// those before `first`. A few rounds settle ordinary boxes. Even in a chain, each round settles at least a warp.
SSD_DEVICE bool block_resolve(int first, RivalWords rivals, int length) {
  auto& fates = shared<Fates>();
  const int own_word = first / kWarp + warp_index();
  bool open = length > 0, kept = length == 0;
  const bool has_neighbours = open && rivals.words[length - 1] == own_word;
  const unsigned neighbours = has_neighbours ? rivals.bits[--length] : 0;  // rivals in this warp
  int cleared = 0;  // entries whose rivals have all been suppressed
  for (;;) {
    unsigned kept_lanes = ballot(kept), open_lanes = ballot(open);
    for (unsigned before = 0; open_lanes != before && open_lanes != 0;) {
      if (open && (neighbours & kept_lanes)) open = false;
      if (open && cleared == length && !(neighbours & open_lanes)) open = false, kept = true;
      before = open_lanes;
      kept_lanes = ballot(kept), open_lanes = ballot(open);
    }
    if (lane_index() == 0) fates.kept[own_word] = kept_lanes, fates.open[own_word] = open_lanes;
    if (!__syncthreads_or(open)) return kept;

    for (; open && cleared < length; ++cleared) {
      const unsigned word = rivals.words[cleared], bits = rivals.bits[cleared];
      if (bits & fates.kept[word]) open = false;
      if (bits & fates.open[word]) break;
    }
    __syncthreads();
  }
}

}  // namespace ssd::cuda
