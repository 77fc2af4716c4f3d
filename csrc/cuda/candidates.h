// The (prior, class) pairs of detect and multiclass_nms, with no tensor of scores. One pass over the rows notes enough
// of each prior to find its good pairs later. A pair's key holds its score, and its prior and column as the index.
#pragma once

#include "cuda/keys.h"
#include "cuda/row.h"
#include "ops/detect.h"

namespace ssd::cuda {

template <class Real>
struct Candidates {
  RowScan<Real> scan;
  Activation activation;
  Real threshold;
  bool best_class_only;
  int column_bits;
  // [B, P] each. Where its two best scores differ, a prior's bound is the key of its best pair.
  Key<Real>* bounds;         // no pair of the prior has a greater key; 0 if none passes the threshold
  Real* runners_up;          // no other pair of the prior has a greater score
  Softmax<Real>* softmaxes;  // under softmax

  Candidates() = default;
  explicit Candidates(const DetectArgs& args)
      : scan(args.scores),
        activation(args.activation),
        threshold(args.selection.score_threshold),
        best_class_only(args.selection.best_class_only),
        column_bits(__builtin_ctz(doubled_to(args.scores.size[2], 1, 1 << 30))) {}

  template <class Take>
  void allocate(Take take) {
    const int64_t rows = scan.rows.view.size[0] * scan.priors;
    take(bounds, rows);
    take(runners_up, rows);
    take(softmaxes, activation == Activation::softmax ? rows : 0);
  }

  SSD_SHARED int first_class() const { return activation == Activation::softmax; }
  SSD_SHARED bool has_runners_up() const { return !best_class_only && columns() - first_class() > 1; }
  SSD_SHARED int priors() const { return scan.priors; }
  SSD_SHARED int columns() const { return scan.rows.columns; }

  SSD_DEVICE Key<Real> key_of(Real score, unsigned prior, int column) const {
    return make_key(score, prior << column_bits | column);
  }
  SSD_DEVICE int prior_of(Key<Real> key) const { return static_cast<unsigned>(index_of(key)) >> column_bits; }
  SSD_DEVICE int column_of(Key<Real> key) const { return index_of(key) & ((1 << column_bits) - 1); }

  static SSD_DEVICE Real score_of(Activation activation, Real value, const Softmax<Real>& softmax) {
    if (activation == Activation::softmax) return softmax.weight(value) / softmax.sum;
    return activation == Activation::sigmoid ? 1 / (1 + Math<Real>::exp(-value)) : value;
  }

  // Summarises this block's priors. Under best_class_only, a prior has one pair and no runner-up.
  template <Activation kActivation>
  SSD_DEVICE void summarise() const {
    const int64_t image = scan.image_in_launch();
    const Summary own = scan.template own_summary<Summary>(image, [&](const Row<Real>& row, int) {
      Summary found = summary_of<kActivation>(row);
      if (best_class_only) {
        const bool is_tied = found.scores.first > threshold && !(found.scores.first > found.scores.second);
        if (ballot(is_tied)) found.scores = best_pair<kActivation>(row, found.softmax);
        found.scores.second = -INFINITY;
      }
      return found;
    });

    const int prior = scan.own_prior();
    if (prior < 0) return;
    const int64_t row = image * priors() + prior;
    const auto [best, runner_up, column] = own.scores;
    bounds[row] = best > threshold ? key_of(best, prior, best > runner_up ? column : 0) : 0;
    runners_up[row] = runner_up;
    if (kActivation == Activation::softmax && runner_up > threshold) softmaxes[row] = own.softmax;
  }

 private:
  struct Summary {
    Softmax<Real> softmax;
    Leaders<Real> scores;  // the second is an upper bound, and so is the first where the two are equal
  };

  // Only the two leaders of a row are activated.
  template <Activation kActivation>
  static SSD_DEVICE Summary summary_of(const Row<Real>& row) {
    Summary found{};
    Leaders<Real>& scores = found.scores;
    if constexpr (kActivation == Activation::softmax) {
      found.softmax = row.softmax(&scores);
      scores.first /= found.softmax.sum, scores.second /= found.softmax.sum;
    } else {
      scores = row.leaders([](Real value) { return value; });
    }
    if constexpr (kActivation == Activation::sigmoid) {
      // The last bit of exp is not sure to be monotonic.
      scores.second = score_of(kActivation, scores.second + Real(0x1p-14), {});
      scores.first = std::fmax(score_of(kActivation, scores.first, {}), scores.second);
    }
    return found;
  }

  // Different logits can round to one score, which then goes to the lower class.
  template <Activation kActivation>
  SSD_DEVICE Leaders<Real> best_pair(const Row<Real>& row, const Softmax<Real>& softmax) const {
    Key<Real> best = make_key<Real>(-INFINITY, 0);
    row.for_each([&](int column, Real value) {
      if (column >= first_class()) best = greater(best, make_key(score_of(kActivation, value, softmax), column));
    });
    best = row.reduce(best, Greatest{});
    return {value_of<Real>(best), -INFINITY, index_of(best)};
  }
};

}  // namespace ssd::cuda
