// The (prior, class) pairs of detect and multiclass_nms in score order, a band at a time, with no tensor of scores.
// A pair's key holds its score and `prior * C + column`.
#pragma once

#include "cuda/row.h"
#include "cuda/select.h"
#include "cuda/sort.h"
#include "ops/detect.h"

namespace ssd::cuda {

template <class Real>
struct Candidates {
  RowScan<Real> scan;
  Activation activation;
  Real threshold;
  int top_k;
  bool best_class_only;
  int band_capacity;
  // [B, P] each. Where its two best scores differ, a prior's bound is the key of its best pair.
  Key<Real>* bounds;         // no pair of the prior has a greater key; 0 if none passes the threshold
  Real* runners_up;          // no other pair of the prior has a greater score
  Softmax<Real>* softmaxes;  // under softmax
  int* contested;            // the priors that may have several pairs in the current band
  int* taken;                // [B, C] pairs of each class met so far
  Key<Real>* bands;          // [B, 2, band_capacity]

  template <class Take>
  void allocate(Take take) {
    // A band costs a few passes over the scores at worst, so the largest must hold a fixed share of them.
    constexpr int64_t kLeastCapacity = 8192, kMostBands = 32;
    const View& scores = scan.rows.view;
    const int64_t images = scores.size[0], rows = images * scores.size[1], pairs = scores.size[1] * scores.size[2];
    band_capacity = lesser(pairs, greater(kLeastCapacity, pairs / kMostBands));
    take(bounds, rows);
    take(runners_up, rows);
    take(softmaxes, activation == Activation::softmax ? rows : 0);
    take(contested, rows);
    take(taken, images * scores.size[2]);
    take(bands, images * 2 * band_capacity);
  }

  SSD_SHARED int first_class() const { return activation == Activation::softmax; }
  SSD_DEVICE int priors() const { return scan.priors; }
  SSD_DEVICE unsigned columns() const { return scan.rows.columns; }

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
  SSD_DEVICE void for_each_passing(const Row<Real>& row, int prior, const Softmax<Real>& softmax, Visit visit) const {
    row.for_each([&](int column, Real value) {
      const Real result = score(strength(value, softmax), softmax);
      if (result > threshold && column >= first_class()) visit(make_key(result, prior * columns() + column), column);
    });
  }

  // Summarises this block's priors. Under best_class_only, a prior has one pair and no runner-up.
  template <bool kBestClassOnly>
  SSD_DEVICE void summarise() const {
    struct Summary {
      Softmax<Real> softmax;
      Leaders<Real> strengths;
      Key<Real> best;
    };
    const int64_t image = scan.image_in_launch();
    const bool soft = activation == Activation::softmax;
    const Summary own = scan.template own_summary<Summary>(image, [&](const Row<Real>& row, int prior) {
      Summary found{};
      if (soft) found.softmax = row.softmax(kBestClassOnly ? nullptr : &found.strengths);
      if (kBestClassOnly) {
        for_each_passing(row, prior, found.softmax, [&](Key<Real> key, int) { found.best = greater(found.best, key); });
        found.best = row.reduce(found.best, Greatest{});
      } else if (activation == Activation::none) {
        found.strengths = row.leaders([](Real value) { return value; });
      } else if (!soft) {
        found.strengths = row.leaders([&](Real value) { return strength(value, {}); });
      }
      return found;
    });

    const int prior = scan.own_prior();
    if (prior < 0) return;
    const int64_t row = image * priors() + prior;
    Key<Real> bound = own.best;
    Real runner_up = -INFINITY;
    if (!kBestClassOnly) {
      const Real best = score(own.strengths.first, own.softmax);
      runner_up = score(own.strengths.second, own.softmax);
      if (best > threshold) bound = make_key(best, prior * columns() + (best > runner_up ? own.strengths.column : 0));
    }
    bounds[row] = bound;
    runners_up[row] = runner_up;
    if (soft && runner_up > threshold) softmaxes[row] = own.softmax;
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
      for_each_bound(kNoCutoff, [&](int, const Summary& summary) { visit(summary.bound); });
    });

    Key<Real>* keys = all_.bands + image() * 2 * all_.band_capacity;
    const unsigned room = lesser(all_.band_capacity, kPairsPerPrior * wanted_priors_);
    unsigned contested, size;
    for (;;) {
      contested = list_contested(floor);
      size = block_append([&](auto next_slot) {
        for_each_pair(contested, floor, [&](Key<Real> key) {
          if (const unsigned slot = next_slot(); slot < room) keys[slot] = key;
        });
      });
      if (size <= room) break;
      floor = block_cutoff<Real>(room - room / 2, room, [&](auto visit) { for_each_pair(contested, floor, visit); });
    }
    ceiling_ = floor - 1;
    wanted_priors_ = lesser(kGrowth * wanted_priors_, kMostPriors);
    return {block_merge_sort(keys, keys + all_.band_capacity, size), static_cast<int>(size)};
  }

  static constexpr int kMostPriors = 1 << 28;  // above the limit on priors, and safe to multiply by 4

 private:
  struct Summary {
    Key<Real> bound;
    Real runner_up;
  };

  static SSD_DEVICE int64_t image() { return blockIdx.x; }
  SSD_DEVICE int64_t first_row() const { return image() * all_.priors(); }

  template <class Visit>
  SSD_DEVICE void for_each_bound(Key<Real> floor, Visit visit) const {
    block_for_each(
        all_.priors(),
        [&](int prior) { return Summary{all_.bounds[first_row() + prior], all_.runners_up[first_row() + prior]}; },
        [&](int prior, const Summary& summary) {
          if (summary.bound >= floor) visit(prior, summary);
        });
  }

  SSD_DEVICE bool is_contested(int prior, Real runner_up, Key<Real> floor) const {
    return runner_up > all_.threshold && make_key(runner_up, prior * all_.columns()) >= floor;
  }

  SSD_DEVICE unsigned list_contested(Key<Real> floor) const {
    return block_append([&](auto next_slot) {
      for_each_bound(floor, [&](int prior, const Summary& summary) {
        if (is_contested(prior, summary.runner_up, floor)) all_.contested[first_row() + next_slot()] = prior;
      });
    });
  }

  // Only the rows of contested priors are read again.
  template <class Visit>
  SSD_DEVICE void for_each_pair(int contested, Key<Real> floor, Visit visit) const {
    const int* taken = all_.taken + image() * all_.columns();
    const auto offer = [&](Key<Real> key, int column) {
      if (key >= floor && key <= ceiling_ && taken[column] < all_.top_k) visit(key);
    };
    for_each_bound(floor, [&](int prior, const Summary& summary) {
      if (!is_contested(prior, summary.runner_up, floor)) {
        offer(summary.bound, index_of(summary.bound) - prior * all_.columns());
      }
    });
    const int shift = all_.scan.rows.shift;
    const bool soft = all_.activation == Activation::softmax;
    for (int slot = thread_index() >> shift; slot < contested; slot += thread_count() >> shift) {
      const int prior = all_.contested[first_row() + slot];
      const Softmax<Real> softmax = soft ? all_.softmaxes[first_row() + prior] : Softmax<Real>{};
      all_.for_each_passing(Row<Real>(all_.scan.rows, image(), prior), prior, softmax, offer);
    }
  }

  const Candidates<Real>& all_;
  int wanted_priors_;
  Key<Real> ceiling_ = kTopKey<Real>;  // keys above it were in earlier bands
};

}  // namespace ssd::cuda
