// Yields one image's (prior, class) candidates in bands of falling score, without scoring them all into memory.
//
// One pass bounds each prior's best score, from its largest logit alone. Priors then wait until the bands reach their
// bound, and only then are their classes scored and pooled. A detector needs the first few hundred candidates, so most
// priors wait for ever. Where classes share the score evenly, as before training, the bounds say little, and a second
// pass replaces them with the exact best scores.
#pragma once

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"
#include "cpu/sort.h"
#include "ops/detect.h"

namespace ssd::SSD_ISA {

template <class T>
class Candidates {
 public:
  explicit Candidates(const DetectArgs& args)
      : activation_(args.activation),
        selection_(args.selection),
        columns_(args.scores.size[2]),
        first_class_(args.activation == Activation::softmax),
        class_bits_(columns_ > 1 ? 32 - __builtin_clz(columns_ - 1) : 0),
        threshold_(args.selection.score_threshold) {}

  int32_t prior_of(Key<T> key) const { return id_of(key) >> class_bits_; }
  int32_t class_of(Key<T> key) const { return id_of(key) & ((1u << class_bits_) - 1); }

  // `wanted` is the size of the first band.
  void start(const Matrix<T>& scores, int64_t wanted, int threads) {
    scores_ = &scores;
    pool_size_ = waiting_size_ = 0;
    classes_in_pool_ = open_classes_ = selection_.top_k ? max(columns_ - first_class_, 0) : 0;
    if (open_classes_ == 0) return;
    std::fill_n(places_left_.reserve(columns_), columns_, selection_.top_k);

    queue_priors(threads, [&](auto... strip) { bound_scores(strip...); });
    pool_best_priors(wanted);
    if (activation_ == Activation::none || waiting_size_ < 4 * wanted) return;
    const int64_t ready = std::count_if(pool_ + 0, pool_ + pool_size_, [&](Key<T> key) { return key < pooled_below_; });
    if (16 * ready >= wanted) return;
    pool_size_ = 0;
    queue_priors(threads, [&](int64_t first, int64_t count, V* bounds, V* tile) {
      for (int64_t i = 0; i < count; ++i) bounds[i] = best_score(first + i * kLanes<T>, tile);
    });
    pool_best_priors(wanted);
  }

  bool exhausted() const { return open_classes_ == 0 || pool_size_ + waiting_size_ == 0; }

  // Puts the next candidates, about `wanted` of them and best first, in `band` after its first `kept`. Returns how
  // many.
  int64_t next_band(int64_t wanted, Buffer<Key<T>>& band, int64_t kept) {
    if (open_classes_ < classes_in_pool_) drop_full_classes();
    if (is_pool_short_) pool_best_priors(wanted);
    const Key<T> cut = min(pooled_below_, estimate_cut<T>(pool_, pool_size_, wanted));
    is_pool_short_ = cut == pooled_below_;
    Key<T>* keys = band.reserve(kept + pool_size_, kept) + kept;
    const int64_t taken = take_below<T>(pool_, pool_size_, cut, keys);
    pool_size_ -= taken;
    sort_keys(keys, taken);

    int64_t count = 0;
    for (int64_t i = 0; i < taken; ++i) {
      int32_t& places = places_left_[class_of(keys[i])];
      keys[count] = keys[i];
      count += places > 0, open_classes_ -= places == 1, places -= places > 0;
    }
    return count;
  }

 private:
  using V = Vec<T>;

  static SSD_SHARED V sigmoid_of(V exp_of_negated) { return 1 / (1 + exp_of_negated); }

  // At least each row's best score. A softmax score is at most the sigmoid of its lead over background.
  void bound_scores(int64_t first, int64_t count, V* bounds, V* tile) const {
    scores_->row_maxima(first, count, first_class_, bounds, tile);
    if (activation_ == Activation::none) return;
    const Matrix<T> background = scores_->first_column();
    for (int64_t i = 0; first_class_ && i < count; ++i) bounds[i] -= background.load_column(first + i * kLanes<T>);
    for (int64_t i = 0; i < count; ++i) {
      bounds[i] = sigmoid_of(exp(-bounds[i])) * T(1.0001) + std::numeric_limits<T>::min();  // slack for rounding
    }
  }

  // Exactly the largest score that `activate` would give.
  SSD_SHARED V best_score(int64_t first, V* tile) const {
    scores_->load_tile(first, tile);
    const Lookahead next = scores_->after(first);
    if (activation_ == Activation::softmax) {
      const V sum = exponentiate(tile, columns_, largest(tile, 0, columns_), next);
      return largest(tile, 1, columns_) / sum;
    }
    V least = splat(kInfinity<T>);
    for (int32_t column = 0; column < columns_; ++column) next.fetch(column), least = min(exp(-tile[column]), least);
    return sigmoid_of(least);
  }

  // Makes every prior wait whose bound passes the threshold. bound(first, count, bounds, tile) covers `count` tiles.
  template <class Bound>
  void queue_priors(int threads, const Bound& bound) {
    const int64_t count = scores_->rows(), tiles = divide_up(count, kLanes<T>);
    V* bounds = bounds_.reserve(tiles);
    for_ranges(tiles, threads, [&](int64_t begin, int64_t end) {
      Buffer<V> tile(columns_ + kLeastTileColumns);
      // Rows are revisited for their background, so a strip of them should stay cached. Columns want long runs.
      const int64_t strip = scores_->is_column_major() ? 16384 / SSD_VECTOR_BYTES : max(256 / columns_, 2);
      for (; begin < end; begin += strip) bound(begin * kLanes<T>, min(strip, end - begin), bounds + begin, tile + 0);
    });
    Key<T>* end = waiting_.reserve(count);
    for (int32_t first = 0; first < count; first += kLanes<T>) {
      const V values = bounds[first / kLanes<T>];
      const Lanes passing = lanes_of(values > threshold_) & first_lanes<T>(count - first);
      end = append_keys(end, rank_of<T>(values), (lane_numbers<Int<T>>() + first) << class_bits_, passing);
    }
    waiting_size_ = end - waiting_;
  }

  SSD_SHARED void activate(V* tile) const {
    if (activation_ == Activation::softmax) softmax(tile, columns_);
    if (activation_ == Activation::sigmoid) {
      for (int32_t column = 0; column < columns_; ++column) tile[column] = sigmoid_of(exp(-tile[column]));
    }
  }

  void drop_full_classes() {
    int64_t size = 0;
    for (int64_t i = 0; i < pool_size_; ++i) pool_[size] = pool_[i], size += places_left_[class_of(pool_[i])] > 0;
    pool_size_ = size, classes_in_pool_ = open_classes_;
  }

  // Afterwards every candidate below pooled_below_ has been pooled.
  void pool_best_priors(int64_t wanted) {
    pooled_below_ = estimate_cut<T>(waiting_, waiting_size_, wanted);
    Key<T>* chosen = chosen_.reserve(waiting_size_);
    const int64_t count = take_below<T>(waiting_, waiting_size_, pooled_below_, chosen);
    waiting_size_ -= count, is_pool_short_ = false;

    V* tile = tile_.reserve(columns_ + kLeastTileColumns);
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      int32_t priors[kLanes<T>];
      Int<T> id_bases[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const Key<T> key = chosen[min(first + lane, count - 1)];
        priors[lane] = prior_of(key), id_bases[lane] = id_of(key);
      }
      scores_->gather_tile(priors, tile);
      for (int64_t i = first + kLanes<T>; i < min(first + 2 * kLanes<T>, count); ++i)
        scores_->prefetch(prior_of(chosen[i]));
      activate(tile);
      pool_tile(tile, load(id_bases), first_lanes<T>(count - first));
    }
  }

  SSD_SHARED void pool_tile(const V* tile, IntVec<T> id_bases, Lanes present) {
    Key<T>* end = pool_.reserve(pool_size_ + int64_t{columns_} * kLanes<T>, pool_size_) + pool_size_;
    if (selection_.best_class_only) {
      const V best = largest(tile, first_class_, columns_);
      IntVec<T> classes = {};
      for (int32_t column = columns_ - 1; column >= first_class_; --column) {
        classes = tile[column] == best ? splat<Int<T>>(column) : classes;
      }
      end = append_keys(end, rank_of<T>(best), id_bases | classes, lanes_of(best > threshold_) & present);
    } else {
      for (int32_t column = first_class_; column < columns_; ++column) {
        const Lanes passing = lanes_of(tile[column] > threshold_) & present;
        // With a compress instruction, appending nothing is cheaper than a branch that goes either way.
        if ((SSD_VECTOR_BYTES == 64 || passing) && places_left_[column]) {
          end = append_keys(end, rank_of<T>(tile[column]), id_bases | column, passing);
        }
      }
    }
    pool_size_ = end - pool_;
  }

  const Activation activation_;
  const Selection selection_;
  const int32_t columns_, first_class_, class_bits_;
  const T threshold_;

  const Matrix<T>* scores_ = nullptr;
  Buffer<V> bounds_, tile_;
  Buffer<Key<T>> waiting_, chosen_;  // priors, each with its bound and class 0
  Buffer<Key<T>> pool_;
  int64_t waiting_size_ = 0, pool_size_ = 0;
  Key<T> pooled_below_ = 0;
  bool is_pool_short_ = true;
  Buffer<int32_t> places_left_;  // of each class's top_k
  int32_t open_classes_ = 0, classes_in_pool_ = 0;
};

}  // namespace ssd::SSD_ISA
