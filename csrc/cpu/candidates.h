// Yields one image's (prior, class) candidates in bands of falling score, without scoring them all into memory.
//
// One pass finds each prior's best score. Priors then wait until the bands reach that score, and only then are their
// classes scored and pooled. A detector needs the first few hundred candidates, so most priors wait for ever.
#pragma once

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"
#include "cpu/sort.h"
#include "detect.h"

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
        threshold_(args.selection.score_threshold),
        hopeless_logit_(logit_below(threshold_)) {}

  int32_t prior_of(Key<T> key) const { return id_of(key) >> class_bits_; }
  int32_t class_of(Key<T> key) const { return id_of(key) & ((1u << class_bits_) - 1); }

  void start(const Matrix<T>& scores, int threads) {
    scores_ = &scores;
    pool_size_ = waiting_size_ = 0;
    pooled_below_ = kLastKey<T>, is_pool_short_ = true;
    classes_in_pool_ = open_classes_ = selection_.top_k ? max(columns_ - first_class_, 0) : 0;
    if (open_classes_ == 0) return;
    std::fill_n(places_left_.reserve(columns_), columns_, selection_.top_k);

    const int64_t count = scores.rows(), tiles = divide_up(count, kLanes<T>);
    Vec<T>* best = best_.reserve(tiles);
    for_ranges(tiles, threads, [&](int64_t begin, int64_t end) {
      Buffer<V> tile(columns_ + kLeastTileColumns);
      for (int64_t index = begin; index < end; ++index) {
        scores.load_tile(index * kLanes<T>, tile);
        best[index] = best_score(tile);
      }
    });
    Key<T>* end = waiting_.reserve(count);
    for (int32_t first = 0; first < count; first += kLanes<T>) {
      const V values = best[first / kLanes<T>];
      const Lanes passing = lanes_of(values > threshold_) & first_lanes<T>(count - first);
      end = append_keys(end, rank_of<T>(values), (lane_numbers<Int<T>>() + first) << class_bits_, passing);
    }
    waiting_size_ = end - waiting_;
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

  // A logit, or a lead over the background's, below which no score can pass. The slack covers rounding.
  static T logit_below(double threshold) {
    if (!(threshold > 1e-30)) return -kInfinity<T>;
    const double score = min(threshold, 1.0) * 0.9999;
    return std::log(score / (1 - score));
  }

  static SSD_SHARED V sigmoid_of(V exp_of_negated) { return 1 / (1 + exp_of_negated); }

  // Exactly the largest score that `activate` would give, or anything that does not pass if none does.
  SSD_SHARED V best_score(V* tile) const {
    const V top = largest(tile, first_class_, columns_);
    if (activation_ == Activation::none) return top;
    const V lead = activation_ == Activation::softmax ? top - tile[0] : top;
    if (!lanes_of(lead >= hopeless_logit_) && hopeless_logit_ > -kInfinity<T>) return splat(-kInfinity<T>);
    if (activation_ == Activation::softmax) {
      const V sum = exponentiate(tile, columns_, max(tile[0], top));
      return largest(tile, 1, columns_) / sum;
    }
    V least = splat(kInfinity<T>);
    for (int32_t column = 0; column < columns_; ++column) least = min(exp(-tile[column]), least);
    return sigmoid_of(least);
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
    waiting_size_ -= count;

    V* tile = tile_.reserve(columns_ + kLeastTileColumns);
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      int32_t priors[kLanes<T>];
      Int<T> id_bases[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const Key<T> key = chosen[min(first + lane, count - 1)];
        priors[lane] = prior_of(key), id_bases[lane] = id_of(key);
      }
      scores_->gather_tile(priors, tile);
      activate(tile);
      pool_tile(tile, load(id_bases), first_lanes<T>(count - first));
    }
  }

  SSD_SHARED void pool_tile(const V* tile, IntVec<T> id_bases, Lanes unfinished) {
    Key<T>* end = pool_.reserve(pool_size_ + int64_t{columns_} * kLanes<T>, pool_size_) + pool_size_;
    const V best = selection_.best_class_only ? largest(tile, first_class_, columns_) : V{};
    for (int32_t column = first_class_; column < columns_; ++column) {
      Lanes passing = lanes_of(tile[column] > threshold_) & unfinished;
      if (selection_.best_class_only) passing &= lanes_of(tile[column] == best), unfinished &= ~passing;
      if (passing && places_left_[column]) end = append_keys(end, rank_of<T>(tile[column]), id_bases | column, passing);
    }
    pool_size_ = end - pool_;
  }

  const Activation activation_;
  const Selection selection_;
  const int32_t columns_, first_class_, class_bits_;
  const T threshold_, hopeless_logit_;

  const Matrix<T>* scores_ = nullptr;
  Buffer<V> best_, tile_;
  Buffer<Key<T>> waiting_, chosen_;  // priors, each with its best score and class 0
  Buffer<Key<T>> pool_;
  int64_t waiting_size_ = 0, pool_size_ = 0;
  Key<T> pooled_below_ = 0;
  bool is_pool_short_ = true;
  Buffer<int32_t> places_left_;  // of each class's top_k
  int32_t open_classes_ = 0, classes_in_pool_ = 0;
};

}  // namespace ssd::SSD_ISA
