// Soft-NMS by one block, on candidates that come in score order, a chunk at a time with one for each thread. They wait
// in a pool with their decayed scores. The best is picked as soon as no candidate still to come could beat it.
#pragma once

#include "core/decay.h"
#include "cuda/candidates.h"
#include "cuda/suppression.h"

namespace ssd::cuda {

template <class Real>
struct Pool {
  Key<Real>* keys;      // 0 once picked or dropped
  Quad<Real>* corners;  // by prior
  int64_t capacity, priors;

  template <class Take>
  void allocate(Take take, int64_t images, int64_t most_candidates, int64_t prior_count) {
    capacity = most_candidates, priors = prior_count;
    take(keys, images * capacity);
    take(corners, images * priors);
  }

  SSD_DEVICE Pool nth(int64_t n) const { return {keys + n * capacity, corners + n * priors, capacity, priors}; }
};

template <class Real>
class SoftSuppressor {
 public:
  SSD_DEVICE SoftSuppressor(const KeptList<Real>& kept, const Pool<Real>& pool, const Candidates<Real>& all,
                            const Decay<Real>& decay, bool class_agnostic)
      : kept_(kept), pool_(pool), all_(all), decay_(decay), group_mask_(class_agnostic ? 0 : -1) {}

  SSD_DEVICE int count() const { return count_; }

  // Pools the candidates of `size` keys, and picks what it can. Ends with a barrier.
  SSD_DEVICE void take(const Key<Real>* keys, int size, const Candidate<Real>& own, bool is_hopeful, Chunk<Real>&) {
    Key<Real> key = is_hopeful ? keys[thread_index()] : 0;
    for (int row = 0; key && row < count_; ++row) {
      if (kept_.groups[row] == own.group) key = decayed(key, iou(own.box(), kept_.at(row).box()));
    }
    const Scan scan = block_scan(key != 0);
    if (key) pool_.keys[size_ + scan.before] = key, pool_.corners[all_.prior_of(key)] = own.corners;
    size_ += scan.total;
    __syncthreads();
    // Decay raises a negative score, though never past 0.
    pick_down_to(greater(keys[size - 1], make_key<Real>(0, 0) + 1));
  }

  SSD_DEVICE void finish() { pick_down_to(1); }

 private:
  struct Leading {
    Key<Real> of_warp[2][kMaxThreads / kWarp];  // for even and odd picks, which saves a barrier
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

      const Candidate<Real> picked{pool_.corners[all_.prior_of(best)], group_of(best)};
      if (thread_index() == 0) kept_.set(count_, best, picked);
      own = 0;
      for (int64_t i = thread_index(); i < size_; i += thread_count()) {
        Key<Real> key = pool_.keys[i];
        if (key && group_of(key) == picked.group) {
          const Real overlap = iou(picked.box(), with_area(pool_.corners[all_.prior_of(key)]));
          pool_.keys[i] = key = key == best ? 0 : decayed(key, overlap);
        }
        own = greater(own, key);
      }
    }
    __syncthreads();
  }

  const KeptList<Real>& kept_;
  const Pool<Real>& pool_;
  const Candidates<Real>& all_;
  const Decay<Real> decay_;
  const int group_mask_;
  int64_t size_ = 0;
  int count_ = 0;
};

}  // namespace ssd::cuda
