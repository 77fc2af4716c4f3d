// Radix selection: finds where the best keys end, without sorting or moving any.
#pragma once

#include "cuda/collectives.h"
#include "cuda/keys.h"

namespace ssd::cuda {

constexpr int kDigitBits = 10;
constexpr int kDigits = 1 << kDigitBits;
static_assert(kDigits % kMaxThreads == 0, "every thread of a block takes the same number of digits");

// The cutoff that every key reaches.
constexpr int kNoCutoff = 1;

struct DigitCounts {
  unsigned of[kDigits];
  // The digit in which the cutoff falls, and how many keys are above and in it.
  unsigned digit, above, within;
};

// Gives a cutoff that between `least` >= 1 and `most` keys reach, or kNoCutoff if there are no more than `most`.
// Between them, the block's threads must call `visit(key)` once for each key in `for_each_key(visit)`. That runs once
// per digit, and a wide range needs fewer digits.
template <class Real, class ForEachKey>
SSD_DEVICE Key<Real> block_cutoff(unsigned least, unsigned most, ForEachKey for_each_key) {
  auto& counts = shared<DigitCounts>();
  const int share = kDigits / thread_count(), top_digit = kDigits - 1 - share * thread_index();
  Key<Real> low = 0, span = kTopKey<Real>;  // the cutoff lies in [low, low + span]
  unsigned above = 0;
  for (int shift = kKeyBits<Real> - kDigitBits;; shift = greater(shift - kDigitBits, 0)) {
    for (int digit = thread_index(); digit < kDigits; digit += thread_count()) counts.of[digit] = 0;
    __syncthreads();
    for_each_key([&](Key<Real> key) {
      if (key - low <= span) atomicAdd(&counts.of[static_cast<int>((key - low) >> shift)], 1u);
    });
    __syncthreads();

    unsigned mine = 0;
    for (int digit = top_digit; digit > top_digit - share; --digit) mine += counts.of[digit];
    const Scan scan = block_scan(mine);
    if (span == kTopKey<Real> && scan.total <= most) return kNoCutoff;
    above += scan.before;
    for (int digit = top_digit; digit > top_digit - share && above < least; --digit) {
      const unsigned within = counts.of[digit];
      if (above + within >= least) counts.digit = digit, counts.above = above, counts.within = within;
      above += within;
    }
    __syncthreads();

    low += static_cast<Key<Real>>(counts.digit) << shift;
    span = (Key<Real>{1} << shift) - 1;
    above = counts.above;
    if (above + counts.within <= most) return low;
  }
}

}  // namespace ssd::cuda
