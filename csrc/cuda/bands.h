// Hands one block the candidates of an image in score order, a band at a time.
//
// A band holds the pairs above a floor, which the priors' bounds suggest. Most priors that reach it give their best
// pair alone. The others are contested, and their rows are read again. Each band reaches a few times as deep as the one
// before, so all of them together cost little more than the last.
#pragma once

#include "cuda/candidates.h"
#include "cuda/select.h"
#include "cuda/sort.h"

namespace ssd::cuda {

// The classes of one image that a block works on.
template <class Real>
struct Territory {
  int image;
  int first, end;
  Rows<Real> rows;  // narrowed to as many columns as cover them
  int first_read;   // where those columns start
  int* taken;       // by column, the places used of top_k
  int top_k;
  Key<Real>* keys;  // room for two bands
  int capacity;     // of a band
};

template <class Real>
struct Band {
  const Key<Real>* keys;  // best first
  int size;
};

// Priors are listed a slab at a time, which bounds the lists.
struct PriorLists {
  static constexpr int kSlab = 9 * kMaxThreads;
  uint16_t reached[kSlab], contested[kSlab];
};

template <class Real>
union BandSpace {
  PriorLists lists;
  SortSpace<Key<Real>> sort;
};

template <class Real>
class BandReader {
 public:
  static constexpr int kMostDepth = 1 << 28;  // more than any bounds promise, and safe to multiply by kGrowth

  // The first band aims at `depth` pairs, and holds at most `room`.
  SSD_DEVICE BandReader(const Candidates<Real>& all, const Territory<Real>& own, int depth, int room)
      : all_(all), own_(own), depth_(depth), room_(lesser(room, own.capacity)) {}

  SSD_DEVICE int depth() const { return depth_; }
  SSD_DEVICE bool exhausted() const { return ceiling_ == 0; }

  // Sizes the next band. If few more candidates are likely to be needed, it stays as large as the last.
  SSD_DEVICE void widen(bool needs_few) {
    depth_ = lesser((needs_few ? 2 : kGrowth) * depth_, kMostDepth);
    if (!needs_few) room_ = lesser(kGrowth * room_, own_.capacity);
  }

  // Leaves out classes that have used up their top_k, if there are any. The band may be empty.
  SSD_DEVICE Band<Real> next(bool are_all_open, BandSpace<Real>& space) {
    const Key<Real> least = make_key(all_.threshold, 0) + 1;  // of the keys that pass
    const Key<Real> usual_top = make_key<Real>(1, 0);
    const auto for_each_bound = [&](auto visit) {
      bool any_passes = false;  // of this thread's priors
      for_each_of(all_.bounds + first_row(), all_.priors(), [&](int, Key<Real> bound) {
        if (bound) any_passes = true, visit(bound);
      });
      if (!any_passes || !all_.has_runners_up()) return;
      for_each_of(all_.runners_up + first_row(), all_.priors(), [&](int prior, Real score) {
        if (score > all_.threshold) visit(all_.key_of(score, prior, 0), kPairsPerRunnerUp);
      });
    };
    Key<Real> floor = least;
    if (all_.priors() * (1 + kPairsPerRunnerUp) > depth_) {
      floor = greater(least, block_cutoff<Real>(depth_ - depth_ / 8, depth_, for_each_bound, least, usual_top));
    }

    const auto for_each_reached = [&](auto visit) { for_each_pair(are_all_open, floor, space.lists, visit); };
    const auto raise_floor = [&](int most, auto for_each) {
      floor = block_cutoff<Real>(room_ - room_ / 8, most, for_each, floor, lesser(ceiling_, usual_top));
    };
    Key<Real>*keys = own_.keys, *spare = own_.keys + own_.capacity;
    unsigned size;
    while ((size = gather(keys, for_each_reached)) > own_.capacity) raise_floor(own_.capacity, for_each_reached);
    if (size > room_) {
      const auto for_each_gathered = [&](auto visit) {
        for_each_of(own_.keys, size, [&](int, Key<Real> key) {
          if (key >= floor) visit(key);
        });
      };
      raise_floor(room_, for_each_gathered);
      size = gather(spare, for_each_gathered);
      keys = spare, spare = own_.keys;
    }
    ceiling_ = floor == least ? 0 : floor - 1;
    return {block_merge_sort(keys, spare, size, space.sort), static_cast<int>(size)};
  }

 private:
  static constexpr int kGrowth = 3;
  // A prior whose second pair reaches a floor often has a third that does.
  static constexpr int kPairsPerRunnerUp = 2;

  SSD_DEVICE int64_t first_row() const { return int64_t{own_.image} * all_.priors(); }

  // Shares an array among the block. A block alone on its multiprocessor has little to hide latency with, so each
  // thread starts a few loads before it uses any.
  template <class Item, class Visit>
  static SSD_DEVICE void for_each_of(const Item* items, int count, Visit visit) {
    constexpr int kInFlight = 4;
    const int step = thread_count();
    int i = thread_index();
    items += i;
#pragma unroll 1
    for (; i + (kInFlight - 1) * step < count; i += kInFlight * step) {
      Item loaded[kInFlight];
#pragma unroll
      for (Item& item : loaded) item = *items, items += step;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) visit(i + k * step, loaded[k]);
    }
#pragma unroll 1
    for (; i < count; i += step, items += step) visit(i, *items);
  }

  // Stores as many of the keys as fit, and counts them all.
  template <class ForEach>
  SSD_DEVICE unsigned gather(Key<Real>* keys, ForEach for_each) const {
    return block_append<Band<Real>>([&](auto next_slot) {
      for_each([&](Key<Real> key) {
        if (const unsigned slot = next_slot(); slot < own_.capacity) keys[slot] = key;
      });
    });
  }

  // Visits the open classes' pairs from `floor` up to the ceiling.
  template <class Visit>
  SSD_DEVICE void for_each_pair(bool are_all_open, Key<Real> floor, PriorLists& lists, Visit visit) const {
    const Real least_score = value_of<Real>(floor);
    const auto offer = [&](Key<Real> key, int column) {
      if (key < floor || key > ceiling_ || column < own_.first || column >= own_.end) return;
      if (are_all_open || own_.taken[column] < own_.top_k) visit(key);
    };
    for (int first = 0; first < all_.priors(); first += PriorLists::kSlab) {
      const Key<Real>* bounds = all_.bounds + first_row() + first;
      const int reached = block_append([&](auto next_slot) {
        for_each_of(bounds, lesser(PriorLists::kSlab, all_.priors() - first), [&](int i, Key<Real> bound) {
          if (bound >= floor) lists.reached[next_slot()] = i;
        });
      });
      const int contested = block_append([&](auto next_slot) {
#pragma unroll 1
        for (int slot = thread_index(); slot < reached; slot += thread_count()) {
          const int i = lists.reached[slot];
          const Key<Real> bound = bounds[i];
          if (all_.key_of(all_.runners_up[first_row() + first + i], first + i, 0) >= floor) {
            lists.contested[next_slot()] = i;
          } else {
            offer(bound, all_.column_of(bound));
          }
        }
      });
      const int shift = own_.rows.shift;
      for (int slot = thread_index() >> shift; slot < contested; slot += thread_count() >> shift) {
        read_row(first + lists.contested[slot], least_score, offer);
      }
    }
  }

  template <class Offer>
  SSD_DEVICE void read_row(int prior, Real least_score, Offer offer) const {
    const Rows<Real>& rows = own_.rows;
    const bool is_softmax = all_.activation == Activation::softmax;
    const Softmax<Real> softmax = is_softmax ? all_.softmaxes[first_row() + prior] : Softmax<Real>{};
    const int first_read = own_.first_read;
    const Row<Real> row(rows, rows.address(own_.image, prior) + first_read * rows.column_step);
    row.for_each([&](int column, Real value) {
      const Real score = all_.score_of(all_.activation, value, softmax);
      if (score >= least_score) offer(all_.key_of(score, prior, first_read + column), first_read + column);
    });
  }

  const Candidates<Real>& all_;
  const Territory<Real>& own_;
  int depth_, room_;
  Key<Real> ceiling_ = kTopKey<Real>;  // keys above it were in earlier bands
};

}  // namespace ssd::cuda
