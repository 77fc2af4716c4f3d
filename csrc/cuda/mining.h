// Hard-negative mining of one image by one block, for mine_hard_negatives and for the loss.
//
// Each prior has a rank, which its thread keeps in a register. Radix selection finds the lowest rank to be chosen, so
// nothing is sorted or moved.
#pragma once

#include "cuda/collectives.h"
#include "cuda/keys.h"
#include "cuda/storage.h"

namespace ssd::cuda {

// The threads of a block. With more, the steps that every warp repeats would outweigh its share of the priors.
constexpr int kFewMiners = 128, kManyMiners = 512;

inline int miners_for(int64_t priors) { return priors <= 6 * kFewMiners ? kFewMiners : kManyMiners; }

// Higher for a higher loss, and highest for NaN. Priors that cannot be chosen may have any rank below kLeastRank.
template <class Real>
using Rank = ValueBits<Real>;
constexpr int kLeastRank = 2;

template <class Real>
SSD_DEVICE Rank<Real> rank_of(Real loss) {
  return make_key(loss, 0, NanRanks::highest) >> kIndexBits;
}

template <class Real>
SSD_DEVICE Real loss_of(Rank<Real> rank) {
  return value_of<Real>(static_cast<Key<Real>>(rank) << kIndexBits);
}

// `read(prior)` gives a rank. It is called once for each of the first priors, and in every pass for the others.
template <class Real, int kThreads, class Read>
class Miner {
 public:
  SSD_DEVICE Miner(int priors, Read read) : priors_(priors), read_(read) {
    for_each_held([&](int k, int prior) { held_[k] = prior < priors ? read(prior) : 0; });
  }

  // Calls `visit(prior, rank)` for this thread's priors, and perhaps for some past the end, whose rank is 0.
  template <class Visit>
  SSD_DEVICE void for_each(Visit visit) const {
    for_each_held([&](int k, int prior) { visit(prior, held_[k]); });
#pragma unroll 1
    for (int first = kHeld * kThreads + thread_index(); first < priors_; first += kRun * kThreads) {
      Rank<Real> ranks[kRun];
#pragma unroll
      for (int k = 0; k < kRun; ++k) ranks[k] = first + k * kThreads < priors_ ? read_(first + k * kThreads) : 0;
#pragma unroll
      for (int k = 0; k < kRun; ++k) visit(first + k * kThreads, ranks[k]);
    }
  }

  // Calls `choose(prior, rank)` for the `wanted` highest ranks, of at most as many as there are priors.
  template <class Choose>
  SSD_DEVICE void mine(unsigned wanted, Choose choose) const {
    if (wanted == 0) return;
    const Cut<Rank<Real>> cut = find_cut<Rank<Real>>(
        wanted, 8 * sizeof(Real), [&](auto count) { for_each([&](int, Rank<Real> rank) { count(rank); }); });
    int last_tied = priors_;
    if (cut.above + cut.within > wanted && cut.low >= kLeastRank) {
      last_tied -= find_cut<unsigned>(wanted - cut.above, 32 - __clz(priors_), [&](auto count) {
                     for_each([&](int prior, Rank<Real> rank) {
                       if (rank == cut.low) count(priors_ - prior);
                     });
                   }).low;
    }
    const Rank<Real> low = greater<Rank<Real>>(cut.low, kLeastRank);
    for_each([&](int prior, Rank<Real> rank) {
      if (rank >= low && (rank > low || prior <= last_tied)) choose(prior, rank);
    });
  }

 private:
  static constexpr int kHeld = 24, kRun = 6;

  // The values from `low` on include the wanted ones: `above` surely, and `within` more, which are all wanted or all
  // equal to `low`.
  template <class Bits>
  struct Cut {
    Bits low;
    unsigned above, within;
  };

  struct Histogram {
    Quad<unsigned> of_thread[kThreads];
    Cut<unsigned> found;  // `low` is a digit
  };

  template <int kFirst = 0, class Visit>
  SSD_DEVICE void for_each_held(Visit visit) const {
#pragma unroll
    for (int k = kFirst; k < kFirst + kRun; ++k) visit(k, k * kThreads + thread_index());
    if constexpr (kFirst + kRun < kHeld) {
      if ((kFirst + kRun) * kThreads < priors_) for_each_held<kFirst + kRun>(visit);
    }
  }

  // Narrows the cut by one digit in each pass over the values, which have this many bits. A thread adds up four digits.
  template <class Bits, class ForEachValue>
  static SSD_DEVICE Cut<Bits> find_cut(unsigned wanted, int bits, ForEachValue for_each_value) {
    auto& histogram = shared<Histogram>();
    unsigned* counts = &histogram.of_thread[0].a;
    const int own = kThreads - 1 - thread_index(), digit_bits = 33 - __clz(kThreads);
    Cut<Bits> cut{};
    Bits span = ~Bits{0};
    do {
      bits = greater(bits - digit_bits, 0);
      histogram.of_thread[own] = {};
      __syncthreads();
      for_each_value([&](Bits value) {
        if (value - cut.low <= span) atomicAdd(counts + static_cast<unsigned>((value - cut.low) >> bits), 1u);
      });
      __syncthreads();

      const auto [a, b, c, d] = histogram.of_thread[own];
      unsigned above = cut.above + block_scan(a + b + c + d).before;
      if (above < wanted && above + (a + b + c + d) >= wanted) {
        unsigned digit = 4 * own + 3;
        for (; above + counts[digit] < wanted; --digit) above += counts[digit];
        histogram.found = {digit, above, counts[digit]};
      }
      __syncthreads();
      cut = {cut.low + (static_cast<Bits>(histogram.found.low) << bits), histogram.found.above, histogram.found.within};
      span = (Bits{1} << bits) - 1;
    } while (bits > 0 && cut.above + cut.within > wanted);
    return cut;
  }

  const int priors_;
  const Read read_;
  Rank<Real> held_[kHeld] = {};
};

}  // namespace ssd::cuda
