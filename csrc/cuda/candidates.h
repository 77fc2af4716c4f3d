// The (prior, class) pairs of detect and multiclass_nms in score order, a band at a time, with no tensor of scores.
// A pair's key holds its score and `prior * C + column`.
#pragma once

#include "../detect.h"
#include "row.h"
#include "select.h"
#include "sort.h"

namespace ssd::cuda {

template <class Real>
struct Candidates {
  View scores;
  Activation activation;
  Real threshold;
  int top_k;
  bool best_class_only;
  int row_shift;
  int band_capacity;
  Key<Real>* bounds;         // [B, P] no pair of the prior has a greater key; 0 if none passes the threshold
  Softmax<Real>* softmaxes;  // [B, P], under softmax
  int* active;               // [B, P] the priors that reach into the current band
  int* taken;                // [B, C] pairs of each class met so far
  Key<Real>* bands;          // [B, 2, band_capacity]

  template <class Take>
  void allocate(Take take) {
    // A band costs a few passes over the scores at worst, so the largest must hold a fixed share of them.
    constexpr int64_t kLeastCapacity = 8192, kMostBands = 32;
    const int64_t images = scores.size[0], rows = images * scores.size[1], pairs = scores.size[1] * scores.size[2];
    band_capacity = lesser(pairs, greater(kLeastCapacity, pairs / kMostBands));
    take(bounds, rows);
    take(softmaxes, activation == Activation::softmax ? rows : 0);
    take(active, rows);
    take(taken, images * scores.size[2]);
    take(bands, images * 2 * band_capacity);
  }

  SSD_SHARED int first_class() const { return activation == Activation::softmax; }
  SSD_DEVICE int priors() const { return scores.size[1]; }
  SSD_DEVICE unsigned columns() const { return scores.size[2]; }

  // A score comes in two steps. Only the second is sure to be monotonic, so a row's bound is taken between them.
  SSD_DEVICE Real strength(Real value, const Softmax<Real>& softmax) const {
    if (activation == Activation::none) return value;
    const bool soft = activation == Activation::softmax;
    const Real power = Math<Real>::exp(soft ? value - softmax.peak : -value);
    return soft ? power : -power;
  }
  SSD_DEVICE Real score(Real strength, const Softmax<Real>& softmax) const {
    if (activation == Activation::none) return strength;
    const bool soft = activation == Activation::softmax;
    return (soft ? strength : 1) / (soft ? softmax.sum : 1 - strength);
  }

  // Calls `visit(key, column)` for this lane's pairs that pass the threshold.
  template <class Visit>
  SSD_DEVICE void for_each_passing(Row<Real>& row, int prior, const Softmax<Real>& softmax, Visit visit) const {
    row.for_each([&](int column, Real value) {
      const Real result = score(strength(value, softmax), softmax);
      if (result > threshold && column >= first_class()) visit(make_key(result, prior * columns() + column), column);
    });
  }

  // A few lanes write one prior's bound, which under best_class_only is the key of its only pair.
  SSD_DEVICE void summarise(int64_t batch_row) const {
    const int64_t image = batch_row / scores.size[1];
    const int prior = batch_row - image * scores.size[1];
    Row<Real> row(scores, image, prior, row_shift, image < scores.size[0]);
    Softmax<Real> softmax{};
    Real strongest = -INFINITY;
    if (activation == Activation::softmax) {
      softmax = row.softmax([&](int column, Real weight) { strongest = greater(strongest, column ? weight : 0); });
    } else if (!best_class_only) {
      row.for_each([&](int, Real value) { strongest = greater(strongest, strength(value, softmax)); });
    }
    Key<Real> bound = 0;
    if (best_class_only) {
      for_each_passing(row, prior, softmax, [&](Key<Real> key, int) { bound = greater(bound, key); });
      bound = row.reduce(bound, Greatest{});
    } else if (const Real best = score(row.reduce(strongest, Greatest{}), softmax); best > threshold) {
      bound = make_key(best, prior * columns());
    }
    if (!row.leads()) return;
    bounds[batch_row] = bound;
    if (activation == Activation::softmax && bound != 0) softmaxes[batch_row] = softmax;
  }
};

template <class Real>
struct Band {
  const Key<Real>* keys;  // best first
  int size;
};

// Hands one block its image's candidates. Each band draws on four times as many priors as the one before, so all
// of them together cost little more than the last.
template <class Real>
class BandReader {
 public:
  SSD_DEVICE BandReader(const Candidates<Real>& all, int first_priors) : all_(all), wanted_priors_(first_priors) {}

  SSD_DEVICE bool exhausted() const { return ceiling_ < kNoCutoff; }

  // Leaves out classes that have used up their top_k. The band may be empty.
  SSD_DEVICE Band<Real> next() {
    constexpr int kGrowth = 4, kPairsPerPrior = 4;
    Key<Real> floor = block_cutoff<Real>(wanted_priors_ - wanted_priors_ / 4, wanted_priors_, [&](auto visit) {
      for_each_bound(kNoCutoff, [&](int, Key<Real> bound) { visit(bound); });
    });
    const int active = block_append([&](auto next_slot) {
      for_each_bound(floor, [&](int prior, Key<Real>) { all_.active[first_row() + next_slot()] = prior; });
    });

    Key<Real>* keys = all_.bands + image() * 2 * all_.band_capacity;
    const unsigned room = lesser(all_.band_capacity, kPairsPerPrior * wanted_priors_);
    unsigned size;
    for (;;) {
      size = block_append([&](auto next_slot) {
        for_each_pair(active, floor, [&](Key<Real> key) {
          if (const unsigned slot = next_slot(); slot < room) keys[slot] = key;
        });
      });
      if (size <= room) break;
      floor = block_cutoff<Real>(room - room / 2, room, [&](auto visit) { for_each_pair(active, floor, visit); });
    }
    ceiling_ = floor - 1;
    wanted_priors_ = lesser(kGrowth * wanted_priors_, kMostPriors);
    return {sorted(keys, keys + all_.band_capacity, size), static_cast<int>(size)};
  }

  static constexpr int kMostPriors = 1 << 28;  // above the limit on priors, and safe to multiply by 4

 private:
  static SSD_DEVICE int64_t image() { return blockIdx.x; }
  SSD_DEVICE int64_t first_row() const { return image() * all_.priors(); }

  template <class Visit>
  SSD_DEVICE void for_each_bound(Key<Real> floor, Visit visit) const {
#pragma unroll 4
    for (int prior = thread_index(); prior < all_.priors(); prior += thread_count()) {
      const Key<Real> bound = all_.bounds[first_row() + prior];
      if (bound >= floor) visit(prior, bound);
    }
  }

  template <class Visit>
  SSD_DEVICE void for_each_pair(int active, Key<Real> floor, Visit visit) const {
    const int* taken = all_.taken + image() * all_.columns();
    const auto offer = [&](Key<Real> key, int column) {
      if (key >= floor && key <= ceiling_ && taken[column] < all_.top_k) visit(key);
    };
    const int shift = all_.best_class_only ? 0 : all_.row_shift;
    for (int slot = thread_index() >> shift; slot < active; slot += thread_count() >> shift) {
      const int prior = all_.active[first_row() + slot];
      if (all_.best_class_only) {
        const Key<Real> key = all_.bounds[first_row() + prior];
        offer(key, index_of(key) - prior * all_.columns());
      } else {
        const bool soft = all_.activation == Activation::softmax;
        Row<Real> row(all_.scores, image(), prior, shift, true);
        all_.for_each_passing(row, prior, soft ? all_.softmaxes[first_row() + prior] : Softmax<Real>{}, offer);
      }
    }
  }

  // Returns whichever of the two arrays ends up with the result.
  static SSD_DEVICE Key<Real>* sorted(Key<Real>* keys, Key<Real>* spare, int size) {
    for (int first = 0; first < size; first += kRun<Key<Real>>) {
      block_sort<Key<Real>>(
          lesser(kRun<Key<Real>>, size - first), [&](int i) { return keys[first + i]; },
          [&](int i, Key<Real> key) { keys[first + i] = key; });
    }
    for (int run = kRun<Key<Real>>; run < size; run *= kWays) {
      for (int i = thread_index(); i < size; i += thread_count()) spare[merged_place(keys, size, run, i)] = keys[i];
      __syncthreads();
      Key<Real>* merged = spare;
      spare = keys, keys = merged;
    }
    return keys;
  }

  const Candidates<Real>& all_;
  int wanted_priors_;
  Key<Real> ceiling_ = kTopKey<Real>;  // keys above it were in earlier bands
};

}  // namespace ssd::cuda
