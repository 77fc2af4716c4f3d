// Greedy NMS by one block, on candidates that come in score order, a chunk at a time with one for each thread.
#pragma once

#include "cuda/box_table.h"
#include "cuda/sieve.h"

namespace ssd::cuda {

// A thread's candidate. Only those of one group suppress each other.
template <class Real>
struct Candidate {
  Quad<Real> corners;
  int group;

  SSD_DEVICE MeasuredBox<Real> box() const { return with_area(corners); }
};

// The detections so far, best first.
template <class Real>
struct KeptList {
  Key<Real>* keys;
  Quad<Real>* corners;
  uint16_t* groups;
  int capacity;

  template <class Take>
  void allocate(Take take, int64_t lists, int64_t most_kept) {
    capacity = most_kept;
    take(keys, lists * capacity);
    take(corners, lists * capacity);
    take(groups, lists * capacity);
  }

  SSD_DEVICE KeptList nth(int64_t n) const {
    return {keys + n * capacity, corners + n * capacity, groups + n * capacity, capacity};
  }

  SSD_DEVICE void set(int row, Key<Real> key, const Candidate<Real>& candidate) const {
    keys[row] = key, corners[row] = candidate.corners, groups[row] = candidate.group;
  }
  SSD_DEVICE Candidate<Real> at(int row) const { return {corners[row], groups[row]}; }
};

// A box for each thread of the block, in shared memory.
template <class Real>
struct Chunk {
  static constexpr int kWords = kWideBlock<Real> / kWarp;

  Quad<Real> corners[kWideBlock<Real>];
  uint16_t groups[kWideBlock<Real>];
  PlaceSieve<kWords> place_sieve;
  GroupSieve<kWords> group_sieve;
  unsigned hopeful[kWords], kept[kWords];
};

// Up to this many kept boxes, sifting them all is quicker than the table.
constexpr int kMostSifted = 8192;

template <class Real>
class Suppressor {
  using Own = Candidate<Real>;

 public:
  SSD_DEVICE Suppressor(const KeptList<Real>& kept, const BoxTable<Real>& table, Real threshold)
      : kept_(kept), table_(table), threshold_(threshold) {
    table.clear(thread_index(), thread_count());
  }

  SSD_DEVICE int count() const { return count_; }

  // Decides the candidates of `size` keys, until the list is full. Ends with a barrier.
  SSD_DEVICE void take(const Key<Real>* keys, int size, const Own& own, bool is_hopeful, Chunk<Real>& chunk) {
    if (count_ > 0) is_hopeful = outlives_kept_boxes(own, is_hopeful, chunk);
    const int row = decide(own, is_hopeful, size, chunk);
    if (row < kept_.capacity) {
      kept_.set(row, keys[thread_index()], own);
      if (table_.buckets) table_.add(row, own.box(), own.group);
    }
    __syncthreads();
  }

  SSD_DEVICE void finish() const {}

 private:
  using Query = typename PlaceSieve<Chunk<Real>::kWords>::Query;

  // Puts the first `size` threads' boxes in the chunk and its sieves. Only warps that are `needed` as members, or
  // `asking` about another box, do that part of the work.
  SSD_DEVICE Query hold(const Own& member, int size, bool needed, const Own& asker, bool asking,
                        Chunk<Real>& chunk) const {
    chunk.corners[thread_index()] = member.corners, chunk.groups[thread_index()] = member.group;
    __syncthreads();
    chunk.place_sieve.lay_out(core_of(with_area(chunk.corners[lane_index() * size / kWarp]), threshold_));
    __syncthreads();
    if (needed) {
      chunk.place_sieve.add(warp_index(), core_of(member.box(), threshold_));
      chunk.group_sieve.add(warp_index(), member.group);
    }
    Query query = chunk.place_sieve.blank_query();
    if (asking) query = chunk.place_sieve.query(core_of(asker.box(), threshold_));
    __syncthreads();
    return query;
  }

  static SSD_DEVICE unsigned suspects(const Own& own, const Query& query, int word, const Chunk<Real>& chunk) {
    return chunk.place_sieve.suspects(query, word) & chunk.group_sieve.suspects(own.group, word);
  }

  SSD_DEVICE bool loses_to(const Own& own, int member, const Chunk<Real>& chunk) const {
    return iou(own.box(), with_area(chunk.corners[member])) > threshold_ && chunk.groups[member] == own.group;
  }

  SSD_DEVICE bool loses_to_any(const Own& own, unsigned suspects, int word, const Chunk<Real>& chunk) const {
    bool loses = false;
    for (; suspects && !loses; suspects &= suspects - 1)
      loses = loses_to(own, word * kWarp + __ffs(suspects) - 1, chunk);
    return loses;
  }

  SSD_DEVICE bool outlives_kept_boxes(const Own& own, bool is_hopeful, Chunk<Real>& chunk) const {
    constexpr int kSiftedPerStep = 32;
    bool must_sift = is_hopeful;
    if (count_ > kMostSifted && is_hopeful) {
      const Search search = table_.search(
          own.box(), own.group, threshold_, 0, 1, count_ / kSiftedPerStep,
          [&](int row) { return iou(own.box(), kept_.at(row).box()) > threshold_ && kept_.groups[row] == own.group; });
      is_hopeful = search != Search::found, must_sift = search == Search::abandoned;
    }
    for (int first = 0; __syncthreads_or(must_sift && first < count_); first += thread_count()) {
      const int size = lesser(thread_count(), count_ - first), row = first + thread_index();
      const Own member = thread_index() < size ? kept_.at(row) : Own{};
      const Query query = hold(member, size, warp_index() * kWarp < size, own, must_sift, chunk);
#pragma unroll 1
      for (int word = 0; must_sift && word * kWarp < size; ++word) {
        if (loses_to_any(own, suspects(own, query, word, chunk), word, chunk)) is_hopeful = must_sift = false;
      }
    }
    return is_hopeful;
  }

  // The warps take turns. Each settles its own word, and the later ones then test the boxes that it kept, so no
  // suppressed box is ever tested as a rival. Gives this thread's row, which is past the list if it has none.
  SSD_DEVICE int decide(const Own& own, bool is_hopeful, int size, Chunk<Real>& chunk) {
    int row = kept_.capacity;
    const unsigned hopeful = ballot(is_hopeful);
    if (lane_index() == 0) chunk.hopeful[warp_index()] = hopeful;
    if (!__syncthreads_or(is_hopeful)) return row;
    const Query query = hold(own, size, hopeful, own, is_hopeful, chunk);
    const unsigned neighbours = is_hopeful ? suspects(own, query, warp_index(), chunk) & lower_lanes() : 0;

    const int own_word = warp_index();
    unsigned words = ballot(lane_index() < warp_count() && chunk.hopeful[lane_index()]);
    for (; words && count_ < kept_.capacity; words &= words - 1) {
      const int word = __ffs(words) - 1;
      if (word == own_word) {
        const unsigned kept = settle_word(own, is_hopeful, neighbours, chunk);
        if (kept >> lane_index() & 1) row = count_ + __popc(kept & lower_lanes());
        if (lane_index() == 0) chunk.kept[word] = kept;
        is_hopeful = false;
      }
      __syncthreads();
      const unsigned kept = chunk.kept[word];
      count_ += __popc(kept);
      if (is_hopeful) is_hopeful = !loses_to_any(own, suspects(own, query, word, chunk) & kept, word, chunk);
    }
    count_ = lesser(count_, kept_.capacity);
    return row;
  }

  // In each round, a lane tests the best of its suspects that is still hopeful. It is kept once it has none left.
  SSD_DEVICE unsigned settle_word(const Own& own, bool is_hopeful, unsigned suspects, const Chunk<Real>& chunk) const {
    const int first = warp_index() * kWarp;
    for (;;) {
      const unsigned hopeful = ballot(is_hopeful);
      suspects = is_hopeful ? suspects & hopeful : 0;
      const unsigned open = ballot(suspects);
      if (!open) return hopeful;
      if (suspects) {
        const int best = __ffs(suspects) - 1;
        if (!loses_to(own, first + best, chunk)) {
          suspects &= suspects - 1;
        } else if (!(open >> best & 1)) {
          is_hopeful = false;
        }
      }
    }
  }

  const KeptList<Real>& kept_;
  const BoxTable<Real>& table_;
  const Real threshold_;
  int count_ = 0;
};

}  // namespace ssd::cuda
