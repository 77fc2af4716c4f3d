// The forward pass reads the logits once, for a loss per prior, and then mines each image. The backward pass writes
// zeros and reads only the chosen rows again. Sums run in prior order and then image order, whatever the threads do.
#include "ops/multibox_loss.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/conventions.h"
#include "cpu/miner.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace ssd::SSD_ISA {
namespace {

template <class T>
struct WeightedCriterion : Criterion<T> {
  std::vector<T> class_weights;  // empty if all are 1
  T total_weight;

  explicit WeightedCriterion(const LossTerms& terms) : Criterion<T>(terms), total_weight(terms.logits.size[2]) {
    if (!terms.class_weights.data) return;
    const Matrix<T> given = Matrix<T>::column(terms.class_weights, 0);
    double total = 0;
    for (int64_t column = 0; column < given.rows(); ++column) total += class_weights.emplace_back(given.at(column, 0));
    total_weight = total;
  }

  T weight(int64_t column) const { return class_weights.empty() ? 1 : class_weights[column]; }
};

// One image's inputs.
template <class T>
struct LossImage {
  Matrix<T> logits, offsets, priors, boxes;
  const int64_t* matches;
  int32_t* columns;

  LossImage(const LossTerms& terms, int64_t image)
      : logits(terms.logits, image),
        offsets(terms.offsets, image),
        priors(terms.priors, image),
        boxes(Matrix<T>::ground_truth(terms.targets, image)),
        matches(&terms.matches.at<int64_t>(0, image, 0)),
        columns(&terms.columns.at<int32_t>(0, image, 0)) {}

  bool has_box(int64_t prior) const { return matches[prior] >= 0 && matches[prior] < boxes.rows(); }

  Offsets<T> error(int64_t prior, const Criterion<T>& criterion) const {
    return criterion.error(as_offsets(offsets.box(prior)), boxes.box(matches[prior]), priors.box(prior));
  }
};

struct LossSums {
  double classification, localization;
  int64_t positives;
};

template <class T>
class LossForward {
 public:
  LossForward(const LossArgs& args, int threads, LossSums* sums)
      : args_(args), criterion_(args.terms), threads_(threads), sums_(sums) {}

  void operator()(int64_t index) {
    const LossImage<T> image(args_.terms, index);
    const int64_t count = image.logits.rows(), tiles = divide_up(count, kLanes<T>);
    LossSums sums = read_positives(image, index);
    T* losses = losses_.reserve(count);
    std::atomic<bool> has_nan{false};
    for_ranges(tiles, threads_, [&](int64_t begin, int64_t end) {
      if (!cross_entropy(image, begin, end, losses)) has_nan = true;
    });
    if (has_nan) sums.classification = std::numeric_limits<double>::quiet_NaN();
    int32_t* end = chosen_ + sums.positives;
    miner_.mine(Matrix<T>(losses, count), image.matches, args_.quota,
                [&](int64_t prior) { image.columns[*end++ = prior] = 0; });
    if (!is_plain(args_.terms)) weigh(image, end, losses);
    for (const int32_t* prior = chosen_; prior < end; ++prior) sums.classification += losses[*prior];
    sums_[index] = sums;
  }

 private:
  using V = Vec<T>;

  // Sets `columns` to each positive's label, lists the positives, and sums their localisation loss.
  LossSums read_positives(const LossImage<T>& image, int64_t index) {
    const int64_t count = image.logits.rows();
    std::fill_n(image.columns, count, kUnchosen);
    int32_t* positives = chosen_.reserve(count);
    LossSums sums = {0, 0, 0};
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      for_each_lane(kinds_of<T>(image.matches, first, count).positive, [&](int lane) {
        const int64_t prior = positives[sums.positives++] = first + lane;
        image.columns[prior] = checked_label(image, index, prior);
        sums.localization += criterion_.smooth_l1(image.error(prior, criterion_));
      });
    }
    return sums;
  }

  int32_t checked_label(const LossImage<T>& image, int64_t index, int64_t prior) const {
    using std::to_string;
    const int64_t box = image.matches[prior], columns = image.logits.columns();
    if (!image.has_box(prior) || !is_usable(image.boxes.box(box))) {
      throw std::invalid_argument("matches[" + to_string(index) + ", " + to_string(prior) + "] is " + to_string(box) +
                                  ", which is not a box with area among that image's " + to_string(image.boxes.rows()));
    }
    const int64_t* starts = args_.terms.targets.starts;
    const int64_t label = args_.labels.at<int64_t>(0, starts ? 0 : index, starts ? starts[index] + box : box);
    if (label < 1 || label >= columns) {
      throw std::invalid_argument("labels must be from 1 to " + to_string(columns - 1) +
                                  " (column 0 is background), got " + to_string(label) + " for box " + to_string(box) +
                                  " of image " + to_string(index));
    }
    return label;
  }

  // Each prior's loss against its label, or against background. False if any is NaN.
  static bool cross_entropy(const LossImage<T>& image, int64_t begin, int64_t end, T* losses) {
    const int64_t count = image.logits.rows(), columns = image.logits.columns();
    constexpr int kRun = 16;  // tiles whose logarithms are taken together, so that their long chains overlap
    Buffer<V> tile(columns + kLeastTileColumns);
    Lanes nan = 0;
    for (; begin < end; begin += kRun) {
      const int run = min<int64_t>(kRun, end - begin);
      V sums[kRun], targets[kRun];
      for (int i = 0; i < run; ++i) {
        const int64_t first = (begin + i) * kLanes<T>;
        image.logits.load_tile(first, tile);
        V target = tile[0];
        for_each_lane(kinds_of<T>(image.matches, first, count).positive,
                      [&](int lane) { target[lane] = tile[image.columns[first + lane]][lane]; });
        const V top = largest<V>(tile, 0, columns);
        targets[i] = target - top, sums[i] = exponentiate<V>(tile, columns, top, image.logits.after(first));
      }
      for (int i = 0; i < run; ++i) {
        const V loss = log(sums[i]) - targets[i];
        nan |= lanes_of(loss != loss);
        store(losses + (begin + i) * kLanes<T>, loss);
      }
    }
    return !nan;
  }

  // Applies the class weights and the smoothing to the losses of the chosen priors.
  void weigh(const LossImage<T>& image, int32_t* end, T* losses) const {
    const int64_t columns = image.logits.columns();
    Buffer<V> tile(columns + kLeastTileColumns);
    std::fill_n(end, kLanes<T>, 0);
    for (const int32_t* rows = chosen_; rows < end; rows += kLanes<T>) {
      V over_columns = {};
      if (criterion_.spread > 0) {
        image.logits.gather_tile(rows, tile);
        const V top = largest<V>(tile, 0, columns);
        for (int64_t column = 0; column < columns; ++column)
          over_columns += (top - tile[column]) * criterion_.weight(column);
        over_columns += log(exponentiate<V>(tile, columns, top, Lookahead::nowhere(tile))) * criterion_.total_weight;
      }
      for (int lane = 0; lane < min<int64_t>(kLanes<T>, end - rows); ++lane) {
        T& loss = losses[rows[lane]];
        loss = criterion_.kept * criterion_.weight(image.columns[rows[lane]]) * loss +
               criterion_.spread * over_columns[lane];
      }
    }
  }

  const LossArgs& args_;
  const WeightedCriterion<T> criterion_;
  const int threads_;
  LossSums* const sums_;
  Buffer<T> losses_;
  Buffer<int32_t> chosen_;  // the positives, then the mined negatives
  Miner<T> miner_;
};

template <class T>
class LossBackward {
 public:
  LossBackward(const LossBackwardArgs& args, int threads) : args_(args), criterion_(args.terms), threads_(threads) {}

  void operator()(int64_t index) {
    const LossImage<T> image(args_.terms, index);
    const Matrix<T> logits_gradient(args_.logits_gradient, index), offsets_gradient(args_.offsets_gradient, index);
    const T* scales = &args_.terms.scales.at<T>(0, index, 0);
    const View& whole = args_.logits_gradient;
    const bool outgrows_cache = whole.size[0] * whole.stride[0] * element_size(whole.dtype) > (16 << 20);
    logits_gradient.fill(scales[0] * 0, outgrows_cache, threads_);  // 0, or NaN
    offsets_gradient.fill(scales[1] * 0, outgrows_cache, threads_);

    const int64_t count = image.logits.rows(), columns = image.logits.columns();
    int32_t *const chosen = chosen_.reserve(count), *end = chosen;
    int64_t prior = 0;
    for (; prior + kLanes<int32_t> <= count; prior += kLanes<int32_t>) {
      end = append(end, lane_numbers<int32_t>() + static_cast<int32_t>(prior),
                   lanes_of(load(image.columns + prior) >= 0));
    }
    for (; prior < count; ++prior) *end = prior, end += image.columns[prior] >= 0;
    std::fill_n(end, kLanes<T>, 0);

    const T class_factor = scales[0] * args_.upstream_classification.at<T>(0, 0, index);
    const T box_factor = scales[1] * args_.upstream_localization.at<T>(0, 0, index);
    Vec<T>* tile = tile_.reserve(columns + kLeastTileColumns);
    for (const int32_t* rows = chosen; rows < end; rows += kLanes<T>) {
      const int lanes = min<int64_t>(kLanes<T>, end - rows);
      image.logits.gather_tile(rows, tile);
      for (int lane = 0; lane < lanes; ++lane) logits_gradient.prefetch(rows[lane]);
      softmax(tile, columns);
      subtract_targets(image, rows, lanes, class_factor, tile);
      logits_gradient.scatter_tile(rows, lanes, tile);

      int32_t positives[kLanes<T>];
      int found = 0;
      for (int lane = 0; lane < lanes; ++lane) {
        if (!image.has_box(rows[lane])) continue;
        const Offsets<T> error = image.error(rows[lane], criterion_);
        int column = 0;
        for (const T part : {error.x, error.y, error.w, error.h})
          tile[column++][found] = criterion_.smooth_l1_slope(part) * box_factor;
        positives[found++] = rows[lane];
      }
      offsets_gradient.scatter_tile(positives, found, tile);
    }
  }

 private:
  // Turns a tile of probabilities into the classification loss's slopes, times `factor`.
  void subtract_targets(const LossImage<T>& image, const int32_t* rows, int lanes, T factor, Vec<T>* tile) const {
    const int64_t columns = image.logits.columns();
    const auto label = [&](int lane) { return min<int64_t>(image.columns[rows[lane]], columns - 1); };
    Vec<T> own = splat<T>(1);
    if (!is_plain(args_.terms)) {
      for (int lane = 0; lane < lanes; ++lane) own[lane] = criterion_.kept * criterion_.weight(label(lane));
      const Vec<T> total = own + criterion_.spread * criterion_.total_weight;
      for (int64_t column = 0; column < columns; ++column) {
        tile[column] = tile[column] * total - criterion_.spread * criterion_.weight(column);
      }
    }
    for (int lane = 0; lane < lanes; ++lane) tile[label(lane)][lane] -= own[lane];
    for (int64_t column = 0; column < columns; ++column) tile[column] *= factor;
  }

  const LossBackwardArgs& args_;
  const WeightedCriterion<T> criterion_;
  const int threads_;
  Buffer<int32_t> chosen_;
  Buffer<Vec<T>> tile_;
};

ThreadSplit split_loss_threads(const View& logits, int threads) {
  return {logits.size[0], threads_for(logits.size[0] * logits.size[1] * (1 + logits.size[2] * 0.15), threads)};
}

template <class T>
void loss_in(const LossArgs& args, int threads) {
  const View& logits = args.terms.logits;
  const int64_t images = logits.size[0];
  if (!args.finds_matches) Conventions<T>::check(args.terms.priors, args.terms.targets.boxes);
  const ThreadSplit split = split_loss_threads(logits, threads);
  Buffer<LossSums> sums;
  sums.zeros(images);
  for_items(logits.size[1] ? images : 0, split.across, [&] { return LossForward<T>(args, split.within, sums); });

  int64_t positives = 0;
  for (int64_t image = 0; image < images; ++image) positives += sums[image].positives;
  const auto scale = [&](int64_t image) { return image_scale<double>(args.reduction, sums[image].positives); };
  const double share = divisor<double>(args.reduction, positives, images);
  const auto finish = [&](double LossSums::* sum, const View& loss, int term) {
    const bool is_reduced = args.reduction != Reduction::none;
    double total = 0;
    for (int64_t image = 0; image < images; ++image) total += scaled(sums[image].*sum, scale(image));
    if (is_reduced) *loss.as<T>() = total / share;
    for (int64_t image = 0; image < images; ++image) {
      const double result = is_reduced ? total : loss.as<T>()[image] = sums[image].*sum;
      args.terms.scales.at<T>(0, image, term) = result == result ? scale(image) / share : result;
    }
  };
  finish(&LossSums::classification, args.classification, 0);
  finish(&LossSums::localization, args.localization, 1);
}

template <class T>
void loss_backward_in(const LossBackwardArgs& args, int threads) {
  const View& logits = args.terms.logits;
  if (logits.size[1] == 0) return;
  for (const View& gradient : {args.logits_gradient, args.offsets_gradient}) {
    prefer_huge_pages(gradient.data,
                      gradient.size[0] * gradient.size[1] * gradient.size[2] * element_size(gradient.dtype));
  }
  const ThreadSplit split = split_loss_threads(logits, threads);
  // Whole stretches of the gradient, so that two threads do not fault in the same huge page.
  for_ranges(logits.size[0], split.across, [&](int64_t begin, int64_t end) {
    LossBackward<T> backward(args, split.within);
    for (int64_t image = begin; image < end; ++image) backward(image);
  });
}

}  // namespace

void multibox_loss(const LossArgs& args, Context& context) {
  if (args.finds_matches) match(default_matching(args.terms), context);
  (any_float64(args.terms.scales) ? loss_in<double> : loss_in<float>)(args, context.threads);
}

void multibox_loss_backward(const LossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.scales) ? loss_backward_in<double> : loss_backward_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
