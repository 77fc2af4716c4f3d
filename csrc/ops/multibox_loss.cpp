// The forward pass reads the logits once, for a loss per prior, and then mines each image. The backward pass writes
// zeros and reads only the chosen rows again. Sums run in prior order and then image order, whatever the threads do.
#include "ops/multibox_loss.h"

#include <stdexcept>
#include <string>

#include "cpu/miner.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace ssd::SSD_ISA {
namespace {

// One image's inputs.
template <class T>
struct LossImage {
  Matrix<T> logits, offsets, priors, boxes;
  const int64_t* matches;
  int32_t* columns;
  Variances<T> variances;

  LossImage(const LossTerms& terms, int64_t image)
      : logits(terms.logits, image),
        offsets(terms.offsets, image),
        priors(terms.priors, 0),
        boxes(Matrix<T>::ground_truth(terms.targets, image)),
        matches(&terms.matches.at<int64_t>(0, image, 0)),
        columns(&terms.columns.at<int32_t>(0, image, 0)),
        variances{static_cast<T>(terms.variances.centre), static_cast<T>(terms.variances.size)} {}

  bool has_box(int64_t prior) const { return matches[prior] >= 0 && matches[prior] < boxes.rows(); }

  // A positive's predicted offsets less its target's.
  Offsets<T> error(int64_t prior) const {
    const Offsets<T> predicted = as_offsets(offsets.box(prior));
    const Offsets<T> target = encode(boxes.box(matches[prior]), priors.box(prior), variances);
    return {predicted.x - target.x, predicted.y - target.y, predicted.w - target.w, predicted.h - target.h};
  }
};

struct LossSums {
  double classification, localization;
  int64_t positives;
};

template <class T>
class LossForward {
 public:
  LossForward(const LossArgs& args, int threads, LossSums* sums) : args_(args), threads_(threads), sums_(sums) {}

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
    for (int64_t i = 0; i < sums.positives; ++i) sums.classification += losses[positives_[i]];
    miner_.mine(Matrix<T>(losses, count), image.matches, args_.quota, [&](int64_t prior) {
      image.columns[prior] = 0;
      sums.classification += losses[prior];
    });
    sums_[index] = sums;
  }

 private:
  using V = Vec<T>;

  // Sets `columns` to each positive's label, lists the positives, and sums their localisation loss.
  LossSums read_positives(const LossImage<T>& image, int64_t index) {
    const int64_t count = image.logits.rows();
    std::fill_n(image.columns, count, kUnchosen);
    int32_t* end = positives_.reserve(count);
    LossSums sums = {0, 0, 0};
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      for_each_lane(kinds_of<T>(image.matches, first, count).positive, [&](int lane) {
        const int64_t prior = end[sums.positives++] = first + lane;
        image.columns[prior] = checked_label(image, index, prior);
        const Offsets<T> error = image.error(prior);
        sums.localization += smooth_l1(error.x) + smooth_l1(error.y) + smooth_l1(error.w) + smooth_l1(error.h);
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

  const LossArgs& args_;
  const int threads_;
  LossSums* const sums_;
  Buffer<T> losses_;
  Buffer<int32_t> positives_;
  Miner<T> miner_;
};

template <class T>
class LossBackward {
 public:
  LossBackward(const LossBackwardArgs& args, int threads) : args_(args), threads_(threads) {}

  void operator()(int64_t index) {
    const LossImage<T> image(args_.terms, index);
    const Matrix<T> logits_gradient(args_.logits_gradient, index), offsets_gradient(args_.offsets_gradient, index);
    const T* scales = args_.terms.scales.as<T>();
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

    const T class_weight = scales[0] * *args_.upstream_classification.as<T>();
    const T box_weight = scales[1] * *args_.upstream_localization.as<T>();
    Vec<T>* tile = tile_.reserve(columns + kLeastTileColumns);
    for (const int32_t* rows = chosen; rows < end; rows += kLanes<T>) {
      const int lanes = min<int64_t>(kLanes<T>, end - rows);
      image.logits.gather_tile(rows, tile);
      for (int lane = 0; lane < lanes; ++lane) logits_gradient.prefetch(rows[lane]);
      softmax(tile, columns);
      for (int lane = 0; lane < lanes; ++lane) tile[min<int64_t>(image.columns[rows[lane]], columns - 1)][lane] -= 1;
      for (int64_t column = 0; column < columns; ++column) tile[column] *= class_weight;
      logits_gradient.scatter_tile(rows, lanes, tile);

      int32_t positives[kLanes<T>];
      int found = 0;
      for (int lane = 0; lane < lanes; ++lane) {
        if (!image.has_box(rows[lane])) continue;
        const Offsets<T> error = image.error(rows[lane]);
        int column = 0;
        for (const T part : {error.x, error.y, error.w, error.h})
          tile[column++][found] = smooth_l1_slope(part) * box_weight;
        positives[found++] = rows[lane];
      }
      offsets_gradient.scatter_tile(positives, found, tile);
    }
  }

 private:
  const LossBackwardArgs& args_;
  const int threads_;
  Buffer<int32_t> chosen_;
  Buffer<Vec<T>> tile_;
};

ThreadSplit split_loss_threads(const View& logits, int threads) {
  return {logits.size[0], threads_for(logits.size[0] * logits.size[1] * (1 + logits.size[2] * 0.15), threads)};
}

template <class T>
void loss_in(const LossArgs& args, int threads) {
  const int64_t images = args.terms.logits.size[1] ? args.terms.logits.size[0] : 0;
  const ThreadSplit split = split_loss_threads(args.terms.logits, threads);
  Buffer<LossSums> sums(images);
  for_items(images, split.across, [&] { return LossForward<T>(args, split.within, sums); });

  LossSums total = {0, 0, 0};
  for (int64_t image = 0; image < images; ++image) {
    total.classification += sums[image].classification, total.localization += sums[image].localization;
    total.positives += sums[image].positives;
  }
  const double divisor = max<int64_t>(total.positives, 1);
  const auto finish = [&](double sum, const View& loss, int term) {
    *loss.as<T>() = sum / divisor;
    args.terms.scales.as<T>()[term] = sum == sum ? 1 / divisor : sum;
  };
  finish(total.classification, args.classification, 0);
  finish(total.localization, args.localization, 1);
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
  (any_float64(args.terms.scales) ? loss_in<double> : loss_in<float>)(args, context.threads);
}

void multibox_loss_backward(const LossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.scales) ? loss_backward_in<double> : loss_backward_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
