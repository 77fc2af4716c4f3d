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

SSD_DEVICE int bit_width(uint64_t value) { return 64 - __clzll(value); }
SSD_DEVICE int bit_width(__uint128_t value) {
  return value >> 64 ? 64 + bit_width(static_cast<uint64_t>(value >> 64)) : bit_width(static_cast<uint64_t>(value));
}

// Gives a cutoff that between `least` >= 1 and `most` keys reach, or kNoCutoff if there are no more than `most`.
// Between them, the block's threads must call `visit(key)` once for each key in `for_each_key(visit)`. That runs once
// per digit, and a wide range needs fewer digits. Keys below `low` do not count. The first digit is spread from there
// to `usual_top`, and keys above that share its last value. `visit(key, weight)` counts a key several times; the
// range from `least` to `most` must then be wider than any key's total.
template <class Real, class ForEachKey>
SSD_DEVICE Key<Real> block_cutoff(unsigned least, unsigned most, ForEachKey for_each_key, Key<Real> low = 0,
                                  Key<Real> usual_top = kTopKey<Real>) {
  auto& counts = shared<DigitCounts>();
  Key<Real> span = kTopKey<Real> - low;  // the cutoff lies in [low, low + span]
  Key<Real> spread = usual_top > low ? usual_top - low : span;
  unsigned above = 0;
  for (bool is_first = true;; is_first = false) {
    const int shift = greater(bit_width(spread) - kDigitBits, 0);
#pragma unroll 1
    for (int digit = thread_index(); digit < kDigits; digit += thread_count()) counts.of[digit] = 0;
    __syncthreads();
    for_each_key([&](Key<Real> key, unsigned weight = 1) {
      if (key - low > span) return;
      atomicAdd(&counts.of[static_cast<int>(lesser<Key<Real>>((key - low) >> shift, kDigits - 1))], weight);
    });
    __syncthreads();

    const int share = kDigits >> (__ffs(thread_count()) - 1), top_digit = kDigits - 1 - share * thread_index();
    unsigned mine = 0;
#pragma unroll 1
    for (int digit = top_digit; digit > top_digit - share; --digit) mine += counts.of[digit];
    const Scan scan = block_scan(mine);
    if (is_first && scan.total <= most) return kNoCutoff;
    above += scan.before;
    if (above < least && above + mine >= least) {
      int digit = top_digit;
      while (above + counts.of[digit] < least) above += counts.of[digit--];
      counts.digit = digit, counts.above = above, counts.within = counts.of[digit];
    }
    __syncthreads();

    const Key<Real> skipped = static_cast<Key<Real>>(counts.digit) << shift;
    low += skipped, span -= skipped;
    if (counts.digit < kDigits - 1) span = lesser(span, (Key<Real>{1} << shift) - 1);
    spread = span, above = counts.above;
    if (above + counts.within <= most) return low;
  }
}

}  // namespace ssd::cuda
