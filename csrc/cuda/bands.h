// Hands one block the candidates of an image in score order, a band at a time.
//
// A band holds the pairs that beat the bound of a certain number of priors. Most such priors give their best pair
// alone. The others are contested, and their rows are read again. Each band draws on a few times as many priors as the
// one before, so all of them together cost little more than the last.
#pragma once

#include "cuda/candidates.h"
#include "cuda/select.h"
#include "cuda/sort.h"

namespace ssd::cuda {

// The classes that a block works on, and how many places each has used of its top_k.
template <class Real>
struct Classes {
  int first, end;
  const Rows<Real>* rows;  // narrowed to as many columns as cover them
  int first_read;          // where those columns start
  int* taken;              // by column
  int top_k;
  int open;  // how many have places left

  SSD_DEVICE bool is_open(int column) const {
    return column >= first && column < end && (open == end - first || taken[column] < top_k);
  }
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
  static constexpr int kMostPriors = 1 << 28;  // above the limit on priors, and safe to multiply by kGrowth

  // `keys` has room for twice `capacity`. The first band draws on `priors`, and holds at most `room` pairs.
  SSD_DEVICE BandReader(const Candidates<Real>& all, int64_t image, Key<Real>* keys, int capacity, int priors, int room)
      : all_(all), image_(image), keys_(keys), capacity_(capacity), priors_(priors), room_(room) {}

  SSD_DEVICE bool exhausted() const { return ceiling_ < kNoCutoff; }

  // Leaves out classes that have used up their top_k. The band may be empty.
  SSD_DEVICE Band<Real> next(const Classes<Real>& classes, BandSpace<Real>& space) {
    const Key<Real> least = make_key(all_.threshold, 0) + 1, usual_top = make_key<Real>(1, 0);
    const Key<Real>* bounds = all_.bounds + first_row();
    Key<Real> floor = kNoCutoff;
    if (priors_ < all_.priors()) {
      const auto for_each_bound = [&](auto visit) {
        block_for_each(
            all_.priors(), [&](int prior) { return bounds[prior]; }, [&](int, Key<Real> key) { visit(key); });
      };
      floor = block_cutoff<Real>(priors_ - priors_ / 5, priors_, for_each_bound, least, usual_top);
    }

    const unsigned room = lesser(capacity_, room_);
    unsigned size;
    for (;;) {
      const auto for_each = [&](auto visit) { for_each_pair(classes, floor, space.lists, visit); };
      size = block_append<Band<Real>>([&](auto next_slot) {
        for_each([&](Key<Real> key) {
          if (const unsigned slot = next_slot(); slot < room) keys_[slot] = key;
        });
      });
      if (size <= room) break;
      floor = block_cutoff<Real>(room - room / 5, room, for_each, greater(floor, least), lesser(ceiling_, usual_top));
    }
    ceiling_ = floor - 1;
    priors_ = lesser(kGrowth * priors_, kMostPriors), room_ = kGrowth * room;
    return {block_merge_sort(keys_, keys_ + capacity_, size, space.sort), static_cast<int>(size)};
  }

 private:
  static constexpr int kGrowth = 3;

  SSD_DEVICE int64_t first_row() const { return image_ * all_.priors(); }

  // Visits the open classes' pairs from `floor` up to the ceiling.
  template <class Visit>
  SSD_DEVICE void for_each_pair(const Classes<Real>& classes, Key<Real> floor, PriorLists& lists, Visit visit) const {
    const auto offer = [&](Key<Real> key, int column) {
      if (key >= floor && key <= ceiling_ && classes.is_open(column)) visit(key);
    };
    for (int first = 0; first < all_.priors(); first += PriorLists::kSlab) {
      const Key<Real>* bounds = all_.bounds + first_row() + first;
      const int reached = block_append([&](auto next_slot) {
        block_for_each(
            lesser(PriorLists::kSlab, all_.priors() - first), [&](int i) { return bounds[i]; },
            [&](int i, Key<Real> bound) {
              if (bound >= floor) lists.reached[next_slot()] = i;
            });
      });
      const int contested = block_append([&](auto next_slot) {
        for (int slot = thread_index(); slot < reached; slot += thread_count()) {
          const int i = lists.reached[slot];
          const Key<Real> bound = bounds[i];
          const Real runner_up = all_.runners_up[first_row() + first + i];
          if (runner_up > all_.threshold && all_.key_of(runner_up, first + i, 0) >= floor) {
            lists.contested[next_slot()] = i;
          } else {
            offer(bound, all_.column_of(bound));
          }
        }
      });
      const int shift = classes.rows->shift;
      for (int slot = thread_index() >> shift; slot < contested; slot += thread_count() >> shift) {
        read_row(classes, first + lists.contested[slot], floor, offer);
      }
    }
  }

  template <class Offer>
  SSD_DEVICE void read_row(const Classes<Real>& classes, int prior, Key<Real> floor, Offer offer) const {
    const Rows<Real>& rows = *classes.rows;
    const Real least = std::fmax(value_of<Real>(floor), all_.threshold);
    const bool is_softmax = all_.activation == Activation::softmax;
    const Softmax<Real> softmax = is_softmax ? all_.softmaxes[first_row() + prior] : Softmax<Real>{};
    const Row<Real> row(rows, rows.address(image_, prior) + classes.first_read * rows.column_step);
    row.for_each([&](int column, Real value) {
      const Real score = all_.score_of(all_.activation, value, softmax);
      column += classes.first_read;
      if (score >= least && score > all_.threshold) offer(all_.key_of(score, prior, column), column);
    });
  }

  const Candidates<Real>& all_;
  const int64_t image_;
  Key<Real>* const keys_;
  const int capacity_;
  int priors_, room_;
  Key<Real> ceiling_ = kTopKey<Real>;  // keys above it were in earlier bands
};

}  // namespace ssd::cuda
