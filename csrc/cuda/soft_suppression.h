// Soft-NMS by one block, on candidates that come in score order, a chunk at a time with one for each thread. They wait
// in a pool with their decayed scores. The best is picked as soon as no candidate still to come could beat it.
#pragma once

#include "core/decay.h"
#include "cuda/candidates.h"
#include "cuda/suppression.h"

namespace ssd::cuda {

template <class Real>
struct Pool {
  Key<Real>* keys;    // 0 once picked or dropped
  Quad<Real>* boxes;  // by prior
  int64_t capacity, priors;

  template <class Take>
  void allocate(Take take, int64_t images, int64_t most_candidates, int64_t prior_count) {
    capacity = most_candidates, priors = prior_count;
    take(keys, images * capacity);
    take(boxes, images * priors);
  }

  SSD_DEVICE Pool nth(int64_t n) const { return {keys + n * capacity, boxes + n * priors, capacity, priors}; }

  SSD_DEVICE Box<Real> box(int prior) const {
    const Quad<Real> four = boxes[prior];
    return {four.a, four.b, four.c, four.d};
  }
};

template <class Real>
class SoftSuppressor {
 public:
  SSD_DEVICE SoftSuppressor(const KeptList<Real>& kept, const Pool<Real>& pool, const Candidates<Real>& all,
                            const Decay<Real>& decay, bool class_agnostic)
      : kept_(kept), pool_(pool), all_(all), decay_(decay), group_mask_(class_agnostic ? 0 : -1) {}

  SSD_DEVICE int count() const { return count_; }

  // Pools the first `size` threads' candidates, and picks what it can. Ends with a barrier.
  SSD_DEVICE void take(const Candidate<Real>& candidate, int size, Chunk<Real>&) {
    auto& leaders = shared<Leading>();
    if (thread_index() == size - 1) leaders.last_met = candidate.key;
    const MeasuredBox<Real> box = measure(candidate.box);
    Key<Real> key = candidate.is_present ? candidate.key : 0;
    for (int row = 0; key && row < count_; ++row) {
      if (kept_.groups[row] == candidate.group) key = decayed(key, iou(box, kept_.measured(row)));
    }
    const Scan scan = block_scan(key != 0);
    if (key) {
      pool_.keys[size_ + scan.before] = key;
      pool_.boxes[all_.prior_of(key)] = {candidate.box.x1, candidate.box.y1, candidate.box.x2, candidate.box.y2};
    }
    size_ += scan.total;
    // Decay raises a negative score, though never past 0.
    const Key<Real> least = greater(leaders.last_met, make_key<Real>(0, 0) + 1);
    __syncthreads();
    pick_down_to(least);
  }

  SSD_DEVICE void finish() { pick_down_to(1); }

 private:
  struct Leading {
    Key<Real> of_warp[2][kMaxThreads / kWarp];  // for even and odd picks, which saves a barrier
    Key<Real> last_met;
  };

  SSD_DEVICE int group_of(Key<Real> key) const { return all_.column_of(key) & group_mask_; }

  SSD_DEVICE Key<Real> decayed(Key<Real> key, Real overlap) const {
    if (!(overlap > decay_.harmless_iou())) return key;
    const Real score = value_of<Real>(key) * decay_.factor(overlap);
    return score > all_.threshold ? make_key(score, index_of(key)) : 0;
  }

  // A thread owns every thread_count()-th place in the pool.
  SSD_DEVICE void pick_down_to(Key<Real> least) {
    auto& leaders = shared<Leading>();
    Key<Real> own = 0;
    for (int64_t i = thread_index(); i < size_; i += thread_count()) own = greater(own, pool_.keys[i]);
    for (; count_ < kept_.capacity; ++count_) {
      Key<Real>* of_warp = leaders.of_warp[count_ % 2];
      own = warp_reduce(own, Greatest{});
      if (lane_index() == 0) of_warp[warp_index()] = own;
      __syncthreads();
      const Key<Real> best = warp_reduce(of_warp[lane_index() & (warp_count() - 1)], Greatest{}, warp_count());
      if (best < least) break;

      const Box<Real> box = pool_.box(all_.prior_of(best));
      if (thread_index() == 0) kept_.set(count_, best, box, group_of(best));
      const MeasuredBox<Real> picked = measure(box);
      own = 0;
      for (int64_t i = thread_index(); i < size_; i += thread_count()) {
        Key<Real> key = pool_.keys[i];
        if (key && group_of(key) == group_of(best)) {
          pool_.keys[i] = key = key == best ? 0 : decayed(key, iou(picked, measure(pool_.box(all_.prior_of(key)))));
        }
        own = greater(own, key);
      }
    }
    __syncthreads();
  }

  const KeptList<Real> kept_;
  const Pool<Real> pool_;
  const Candidates<Real>& all_;
  const Decay<Real> decay_;
  const int group_mask_;
  int64_t size_ = 0;
  int count_ = 0;
};

}  // namespace ssd::cuda
