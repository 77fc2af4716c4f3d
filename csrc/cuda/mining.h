// Hard-negative mining of one image by one block, for mine_hard_negatives and for the loss.
#pragma once

#include "cuda/select.h"
#include "ops/mine_hard_negatives.h"

namespace ssd::cuda {

template <class Real>
struct MinedPrior {
  Real loss;
  bool positive, background;
};

// Reads the priors through `read(prior)`, several times, and ends in `settle(prior, read(prior), chosen)` for each.
// A prior stays with one thread throughout. Returns the number of positives.
template <class Real, class Read, class Settle>
SSD_DEVICE unsigned block_mine(int priors, const Quota& quota, Read read, Settle settle) {
  const auto for_each_prior = [&](auto visit) {
    block_for_each(priors, read, [&](int prior, MinedPrior<Real> found) {
      visit(prior, found, make_key(found.loss, prior, NanRanks::highest));
    });
  };

  uint64_t counts = 0;  // positives in the high half, background in the low
  for_each_prior([&](int, MinedPrior<Real> found, Key<Real>) {
    counts += static_cast<uint64_t>(found.positive) << 32 | found.background;
  });
  counts = block_sum(counts);
  const unsigned positives = counts >> 32, wanted = quota.negatives(positives, static_cast<unsigned>(counts));

  Key<Real> cutoff = 0;
  if (wanted > 0) {
    cutoff = block_cutoff<Real>(wanted, wanted, [&](auto visit) {
      for_each_prior([&](int, MinedPrior<Real> found, Key<Real> key) {
        if (found.background) visit(key);
      });
    });
  }
  for_each_prior([&](int prior, MinedPrior<Real> found, Key<Real> key) {
    settle(prior, found, found.background && wanted > 0 && key >= cutoff);
  });
  return positives;
}

}  // namespace ssd::cuda
