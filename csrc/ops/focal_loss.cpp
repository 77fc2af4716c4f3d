// Each pass reads the logits once, a tile at a time. A tile is whole lines or part of one line, so its gradient is one
// stretch of memory. Sums run within a tile and then in the tiles' order, whatever the threads do.
#include "ops/focal_loss.h"

#include <stdexcept>
#include <string>

#include "cpu/half.h"
#include "cpu/labels.h"
#include "cpu/miner.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {
namespace {

constexpr int kFocalTile = 2048;  // its values, weights and results stay in the first-level cache
constexpr int kFocalChains = 4;   // vectors whose instructions the compiler can interleave

// The priors in a tile's rows that are not background.
template <class T>
class SpecialPriors {
 public:
  struct Matched {
    int row, column;
    T target;
  };
  StackBuffer<Matched> matched;
  StackBuffer<int32_t> ignored;
  int matched_count = 0, ignored_count = 0;

  void list(const FocalTerms& terms, const ScoreTile& tile) {
    if (tile.image == image_ && tile.first_row == first_row_) return;
    image_ = tile.image, first_row_ = tile.first_row, matched_count = ignored_count = 0;
    matched.reserve(tile.rows), ignored.reserve(tile.rows);
    const int64_t* matches = &terms.matches.at<int64_t>(0, image_, first_row_);
    for (int first = 0; first < tile.rows; first += kLanes<T>) {
      for_each_lane(first_lanes<T>(tile.rows - first) & ~kinds_of<T>(matches, first, tile.rows).background,
                    [&](int lane) {
                      const int row = first + lane, prior = first_row_ + row;
                      if (matches[row] < 0) {
                        ignored[ignored_count++] = row;
                      } else {
                        const T target = terms.quality.data ? Matrix<T>::column(terms.quality, image_).at(prior, 0) : 1;
                        matched[matched_count++] = {row, checked_label(terms, prior, matches[row]), target};
                      }
                    });
    }
  }

 private:
  int checked_label(const FocalTerms& terms, int prior, int64_t box) const {
    using std::to_string;
    const View& labels = terms.labels.boxes;
    const int64_t* starts = terms.labels.starts;
    const int64_t count = starts ? starts[image_ + 1] - starts[image_] : labels.size[1];
    if (box >= count) {
      throw std::invalid_argument("matches[" + to_string(image_) + ", " + to_string(prior) + "] is " + to_string(box) +
                                  ", but that image has " + to_string(count) + " labels");
    }
    return checked_column(labels.at<int64_t>(image_, starts ? starts[image_] + box : box, 0), terms.logits.size[2],
                          image_, box);
  }

  int64_t image_ = -1;
  int first_row_ = 0;
};

// One thread's work on tiles: the loss or, with kSlope, its gradient.
template <class T, bool kSlope>
class FocalPass {
 public:
  FocalPass(const FocalTerms& terms, const ScoreTiling& tiling, const View& gradient)
      : terms_(terms), tiling_(tiling), gradient_(gradient), focal_(terms.options) {}

  // Gives the tile's loss, or writes its gradient. Either is multiplied by `scale`.
  T operator()(const ScoreTile& tile, T scale) {
    specials_.list(terms_, tile);
    const T weight = scale * static_cast<T>(terms_.options.negative_weight);
    if (!(weight == weight_)) std::fill_n(weights_, tiling_.rows * tiling_.columns, weight_ = weight);
    const int count = tile.rows * tile.columns;
    const bool writes_in_place = kSlope && gradient_.dtype == kNative;
    const T* values = read(tile);
    T* slopes = writes_in_place ? &gradient_.at<T>(tile.image, tile.first_row, tile.first_column) : slopes_;

    weigh_specials(tile, weight * 0);  // NaN stays NaN
    V sum = {};
    focal_.with_gamma([&](auto kind) {
      sum = background<kind.value>(values, count, slopes, next(terms_.logits, tile), next(gradient_, tile));
    });
    weigh_specials(tile, weight);
    sum += matched(tile, values, slopes, scale);
    if (kSlope && !writes_in_place) write(tile, count);
    return reduce_sum(sum);
  }

 private:
  using V = Vec<T>;
  static constexpr Dtype kNative = sizeof(T) == 4 ? Dtype::float32 : Dtype::float64;
  static constexpr int kStep = kFocalChains * kLanes<T>;

  int place(const ScoreTile& tile, int row, int column) const {
    return tiling_.by_column ? column * tile.rows + row : row * tile.columns + column;
  }

  // The same stretch of the next tile.
  Lookahead next(const View& view, const ScoreTile& tile) const {
    if (!view.data) return Lookahead::nowhere(slopes_);
    const int64_t size = element_size(view.dtype);
    const int64_t step = tiling_.across > 1 ? tile.columns * view.stride[2] : tile.rows * view.stride[1];
    const int64_t start = view.offset(tile.image, tile.first_row, tile.first_column);
    return {reinterpret_cast<uintptr_t>(view.data) + (start + step) * size, size};
  }

  // The tile's logits end to end: where they are if they lie so, and otherwise a copy.
  const T* read(const ScoreTile& tile) {
    const View& logits = terms_.logits;
    const bool by_column = tiling_.by_column;
    int lines = by_column ? tile.columns : tile.rows, length = by_column ? tile.rows : tile.columns;
    const int64_t line_stride = logits.stride[by_column ? 2 : 1];
    const int64_t stride = length == 1 ? line_stride : logits.stride[by_column ? 1 : 2];
    if (line_stride == length * stride) length *= lines, lines = 1;
    const int64_t start = logits.offset(tile.image, tile.first_row, tile.first_column);
    if (logits.dtype == kNative && stride == 1 && lines == 1) return logits.as<T>() + start;
    with_elements(logits.dtype, logits.data, [&](const auto* data) {
      for (int line = 0; line < lines; ++line) {
        const auto* source = data + start + line * line_stride;
        T* target = values_ + line * length;
        if (stride == 1 && length >= kLanes<T>) {
          const int last = length - kLanes<T>;  // that vector overlaps the one before
          for (int i = 0; i < last; i += kLanes<T>) store(target + i, load_vector<T>(source + i));
          store(target + last, load_vector<T>(source + last));
        } else {
          for (int i = 0; i < length; ++i) target[i] = from_stored<T>(source[i * stride]);
        }
      }
    });
    return values_;
  }

  void write(const ScoreTile& tile, int count) const {
    with_elements(gradient_.dtype, gradient_.data, [&](auto* data) {
      auto* target = data + gradient_.offset(tile.image, tile.first_row, tile.first_column);
      int i = 0;
      for (; i + kLanes<T> <= count; i += kLanes<T>) store_vector(target + i, load(slopes_ + i));
      for (; i < count; ++i) target[i] = to_stored<std::decay_t<decltype(*data)>>(slopes_[i]);
    });
  }

  template <class Visit>
  SSD_SHARED void for_each_matched(const ScoreTile& tile, Visit&& visit) const {
    for (int i = 0; i < specials_.matched_count; ++i) {
      const auto& prior = specials_.matched[i];
      const int column = prior.column - tile.first_column;
      if (column >= 0 && column < tile.columns) visit(place(tile, prior.row, column), prior.target);
    }
  }

  void weigh_specials(const ScoreTile& tile, T weight) {
    for_each_matched(tile, [&](int at, T) { weights_[at] = weight; });
    for (int i = 0; i < specials_.ignored_count; ++i) {
      const int row = specials_.ignored[i];
      if (tiling_.by_column) {
        for (int column = 0; column < tile.columns; ++column) weights_[place(tile, row, column)] = weight;
      } else {
        std::fill_n(weights_ + place(tile, row, 0), tile.columns, weight);
      }
    }
  }

  template <class Visit>
  static SSD_SHARED void for_each_chain(int first, Visit&& visit) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kFocalChains; ++chain) {
      visit(chain, first + chain * kLanes<T>, chain * SSD_VECTOR_BYTES % 64 == 0);  // true once a cache line
    }
  }

  // Two loops, because each vector is one long chain of instructions, and the CPU overlaps more of two short ones.
  template <Gamma kGamma>
  __attribute__((noinline)) V background(const T* values, int count, T* slopes, Lookahead reads, Lookahead writes) {
    const Focal<T, V, kSlope> focal = focal_;
    const int whole = count / kStep * kStep;
    for (int first = 0; first < whole; first += kStep) {
      V odds[kFocalChains];
      for_each_chain(first, [&](int chain, int at, bool starts_line) {
        if (kSlope && starts_line) writes.fetch(at);
        odds[chain] = Logistic<V>::odds_of(load(values + at));
      });
      for_each_chain(first, [&](int chain, int at, bool) { store(odds_ + at, odds[chain]); });
    }
    V sum = {};
    for (int first = 0; first < whole; first += kStep) {
      V results[kFocalChains];
      for_each_chain(first, [&](int chain, int at, bool starts_line) {
        if (starts_line) reads.fetch(at);
        results[chain] = focal.template background<kGamma>(load(values + at), load(odds_ + at));
      });
      for_each_chain(first, [&](int chain, int at, bool) {
        if (kSlope) store(slopes + at, results[chain] * load(weights_ + at));
        if (!kSlope) sum = multiply_add(results[chain], load(weights_ + at), sum);
      });
    }
    for (int first = whole; first < count; first += kLanes<T>) {
      const V result = focal.template background<kGamma>(load_first(values + first, count - first));
      const V weighted = result * load_first(weights_ + first, count - first);
      if (kSlope) store_first(slopes + first, weighted, count - first);
      if (!kSlope) sum += weighted;
    }
    return sum;
  }

  V matched(const ScoreTile& tile, const T* values, T* slopes, T scale) const {
    V sum = {}, logits = {}, targets = {};
    int places[kLanes<T>], count = 0;
    const auto flush = [&] {
      const V results = focal_.matched(logits, targets) * scale;
      if (!kSlope) sum += mask_of<T>(first_lanes<T>(count)) ? results : V{};
      for (int lane = 0; kSlope && lane < count; ++lane) slopes[places[lane]] = results[lane];
      count = 0;
    };
    for_each_matched(tile, [&](int at, T target) {
      logits[count] = values[at], targets[count] = target, places[count] = at;
      if (++count == kLanes<T>) flush();
    });
    if (count) flush();
    return sum;
  }

  [[maybe_unused]] const FlushSubnormals flushing_{};
  const FocalTerms& terms_;
  const ScoreTiling tiling_;
  const View gradient_;
  const Focal<T, V, kSlope> focal_;
  SpecialPriors<T> specials_;
  T weight_ = std::numeric_limits<T>::quiet_NaN();  // what `weights_` holds between tiles
  alignas(64) T values_[kFocalTile], odds_[kFocalTile], weights_[kFocalTile], slopes_[kFocalTile];
};

// Calls use(pass, tile, number) for each tile of the batch.
template <class T, bool kSlope, class Use>
void for_each_tile(const FocalTerms& terms, const ScoreTiling& tiling, const View& gradient, int threads, Use use) {
  const int64_t tiles = terms.logits.size[0] * tiling.per_image;
  for_ranges(tiles, threads_for(tiles * tiling.rows * tiling.columns * 0.25, threads), [&](int64_t begin, int64_t end) {
    FocalPass<T, kSlope> pass(terms, tiling, gradient);
    for (int64_t i = begin; i < end; ++i) use(pass, tiling.tile(i / tiling.per_image, i % tiling.per_image), i);
  });
}

template <class T>
void focal_loss_in(const FocalLossArgs& args, int threads) {
  const View& logits = args.terms.logits;
  ScoreTiling tiling{};
  StackBuffer<T> sums;
  if (logits.size[0] * logits.size[1] > 0) {
    tiling = {logits, lies_by_column(logits), kFocalTile, kFocalTile};
    sums.reserve(logits.size[0] * tiling.per_image);
    for_each_tile<T, false>(args.terms, tiling, View{}, threads,
                            [&](auto& pass, const ScoreTile& tile, int64_t number) { sums[number] = pass(tile, 1); });
  }
  for (int64_t image = 0; image < logits.size[0]; ++image) {
    double sum = 0;
    for (int tile = 0; tile < tiling.per_image; ++tile) sum += sums[image * tiling.per_image + tile];
    finish_image<T>(args, image, sum);
  }
}

template <class T>
void focal_loss_backward_in(const FocalLossBackwardArgs& args, int threads) {
  const View& gradient = args.gradient;
  const int64_t count = gradient.size[0] * gradient.size[1] * gradient.size[2];
  if (count == 0) return;
  prefer_huge_pages(gradient.data, count * element_size(gradient.dtype));
  const ScoreTiling tiling(gradient, lies_by_column(gradient), kFocalTile, kFocalTile);
  for_each_tile<T, true>(args.terms, tiling, gradient, threads, [&](auto& pass, const ScoreTile& tile, int64_t) {
    pass(tile, image_scale<T>(args.terms, args.upstream, tile.image));
  });
}

}  // namespace

void focal_loss(const FocalLossArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_loss_in<double> : focal_loss_in<float>)(args, context.threads);
}

void focal_loss_backward(const FocalLossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_loss_backward_in<double> : focal_loss_backward_in<float>)(args,
                                                                                                       context.threads);
}

}  // namespace ssd::SSD_ISA
