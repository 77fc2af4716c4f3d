// A thread takes an image, and its boxes one at a time: it lists the box's candidates, scores them and picks. Each
// point remembers only the box that holds it best, which settles any contest at the end.
#include "ops/match_aligned.h"

#include "cpu/half.h"
#include "cpu/labels.h"
#include "cpu/matrix.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"
#include "cpu/sort.h"
#include "ops/match.h"

namespace ssd::SSD_ISA {
namespace {

// Points in groups of one vector. A grid's neighbouring points lie close together, so the groups' hulls rule out
// nearly all of them, a vector of groups at a time.
template <class T>
class PointGroups {
 public:
  using V = Vec<T>;

  explicit PointGroups(const Matrix<T>& points)
      : group_count_(divide_up(points.rows(), kLanes<T>)),
        block_count_(divide_up(group_count_, kLanes<T>)),
        groups_(group_count_),
        hulls_(block_count_) {
    const V far = splat(kInfinity<T>);
    std::fill_n(&hulls_[0], block_count_, Box<V>{far, far, -far, -far});
    for (int64_t group = 0; group < group_count_; ++group) {
      V tile[kLeastTileColumns];
      points.load_tile(group * kLanes<T>, tile);
      const V x = tile[0], y = tile[1];
      groups_[group] = {mask_of<T>(first_lanes<T>(points.rows() - group * kLanes<T>)) ? x : far, y};
      Box<V>& hull = hulls_[group / kLanes<T>];
      const int lane = group % kLanes<T>;
      hull.x1[lane] = reduce_min(min(x, far)), hull.x2[lane] = reduce_max(max(x, -far));  // passing over NaN
      hull.y1[lane] = reduce_min(min(y, far)), hull.y2[lane] = reduce_max(max(y, -far));
    }
  }

  // Writes the points that are strictly inside the box, in rising order, and returns their end.
  int32_t* list_inside(const Box<T> box, int32_t* end) const {
    for (int64_t block = 0; block < block_count_; ++block) {
      for_each_lane(lanes_of(reaches(box, hulls_[block])), [&](int lane) {
        const int32_t group = block * kLanes<T> + lane;
        const auto& [x, y] = groups_[group];
        end = append(end, lane_numbers<int32_t>() + group * kLanes<T>, lanes_of(reaches(box, Box<V>{x, y, x, y})));
      });
    }
    return end;
  }

 private:
  struct Group {
    V x, y;
  };
  const int64_t group_count_, block_count_;
  Buffer<Group> groups_;
  Buffer<Box<V>> hulls_;
};

template <class T>
class Aligner {
 public:
  Aligner(const MatchAlignedArgs& args, const PointGroups<T>& groups)
      : args_(args), groups_(groups), rules_(args.options), point_count_(args.points.size[1]) {
    candidates_.reserve(point_count_), picked_.reserve(point_count_), holders_.reserve(point_count_);
  }

  void operator()(int64_t image) {
    image_ = image, picked_count_ = 0;
    matches_ = &args_.matches.at<int64_t>(0, image, 0);
    std::fill_n(matches_, point_count_, kBackground);
    std::fill_n(&args_.quality.at<T>(0, image, 0), point_count_, 0);
    const Matrix<T> boxes = Matrix<T>::ground_truth(args_.targets, image), predicted(args_.predicted, image);
    if (boxes.rows() == 0) return;
    std::fill_n(&holders_[0], point_count_, kLastKey<T>);
    for (int32_t index = 0; index < boxes.rows(); ++index) {
      if (const Box<T> box = boxes.box(index); is_usable(box)) pick(index, score_candidates(index, box, predicted));
    }
    settle(boxes, predicted);
  }

 private:
  using V = Vec<T>;
  static constexpr int64_t kContested = -3;  // in `matches`, until `settle`

  int column_of(int32_t box) const {
    const int64_t* starts = args_.targets.starts;
    const int64_t label = args_.labels.at<int64_t>(0, starts ? 0 : image_, starts ? starts[image_] + box : box);
    return checked_column(label, args_.scores.size[2], image_, box);
  }

  // In a loop of their own, so that many cache misses overlap. Pads the points and the scores to whole vectors.
  template <class ColumnOf>
  T* read_scores(int32_t* points, int64_t count, ColumnOf column_at) {
    T* scores = scores_.reserve(count);
    const View view = args_.scores;
    with_elements(view.dtype, view.data, [&](const auto* data) {
      data += view.offset(image_, 0, 0);
      for (int64_t i = 0; i < count; ++i) scores[i] = from_stored<T>(data[view.offset(0, points[i], column_at(i))]);
    });
    store(points + count, Vec<int32_t>{}), store(scores + count, V{});
    return scores;
  }

  // Leaves the box's candidates and their metrics in the buffers, and returns their number.
  int64_t score_candidates(int32_t index, const Box<T>& box, const Matrix<T>& predicted) {
    const int column = column_of(index);
    int32_t* const points = candidates_;
    const int64_t count = groups_.list_inside(rules_.reach(box), points) - points;
    T* const scores = read_scores(points, count, [column](int64_t) { return column; });
    const Box<V> boxes = {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
    Key<T>* const keys = keys_.reserve(count);
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const V score = load(scores + first), overlap = rules_.overlap(boxes, predicted.gather_boxes(points + first));
      if (const Lanes bad = lanes_of((score < 0) & (score > -kInfinity<T>))) refuse(score[__builtin_ctz(bad)]);
      store(scores + first, rules_.metric(score, overlap));
      append_keys(keys + first, rank_of<T>(overlap), splat<Int<T>>(index), first_lanes<T>(kLanes<T>));
    }
    store(scores + count, V{});
    Key<T>* const holders = holders_;
    for (int64_t i = 0; i < count; ++i) holders[points[i]] = std::min(holders[points[i]], keys[i]);
    return count;
  }

  [[noreturn]] void refuse(T score) const {
    throw std::invalid_argument("scores must be probabilities, got " + std::to_string(score) + " in image " +
                                std::to_string(image_) + ". If they are logits, pass logits.sigmoid()");
  }

  // A metric above 0 that top_k of them reach, if that many are above 0: the least of as many disjoint maxima.
  T metric_floor(const T* metrics, int64_t count) const {
    const int64_t step = divide_up(args_.options.top_k, kLanes<T>) * kLanes<T>;
    V least = splat(step && step <= count ? kInfinity<T> : 0);
    for (int64_t start = 0; start < step && step <= count; start += kLanes<T>) {
      V greatest = {};
      for (int64_t first = start; first < count; first += step) greatest = max(greatest, load(metrics + first));
      least = min(least, greatest);
    }
    return reduce_min(least);
  }

  void pick(int32_t index, int64_t count) {
    const T* metrics = scores_;
    const T floor = metric_floor(metrics, count);
    Key<T>*const keys = keys_, *end = keys;
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      const V metric = load(metrics + first);
      const IntVec<T> places = lane_numbers<Int<T>>() + static_cast<Int<T>>(first);
      end = append_keys(end, rank_of<T>(metric), places, lanes_of((metric >= floor) & (metric > 0)));
    }
    if (end - keys > args_.options.top_k) sort_keys(keys, end - keys), end = keys + args_.options.top_k;
    for (const Key<T>* key = keys; key < end; ++key) {
      const int32_t point = candidates_[id_of(*key)];
      const bool is_first = matches_[point] == kBackground;
      matches_[point] = is_first ? index : kContested;
      picked_[picked_count_] = point, picked_count_ += is_first;
    }
  }

  // Gives each picked point its box, and then its quality.
  void settle(const Matrix<T>& boxes, const Matrix<T>& predicted) {
    int32_t *const points = picked_, *const owners = candidates_;
    for (int64_t i = 0; i < picked_count_; ++i) {
      int64_t& match = matches_[points[i]];
      owners[i] = match = match == kContested ? id_of(holders_[points[i]]) : match;
    }
    store(owners + picked_count_, Vec<int32_t>{});
    T* const metrics = read_scores(points, picked_count_, [&](int64_t i) { return column_of(owners[i]); });
    Best* const bests = bests_.zeros(boxes.rows());
    for (int64_t first = 0; first < picked_count_; first += kLanes<T>) {
      const V overlap = rules_.overlap(boxes.gather_boxes(owners + first), predicted.gather_boxes(points + first));
      const V metric = rules_.metric(load(metrics + first), overlap);
      store(metrics + first, metric);
      for_each_lane(first_lanes<T>(picked_count_ - first), [&](int lane) {
        Best& best = bests[owners[first + lane]];
        best = {std::max(best.metric, metric[lane]), std::max(best.overlap, overlap[lane])};
      });
    }
    for (int64_t i = 0; i < picked_count_; ++i) {
      const Best& best = bests[owners[i]];
      args_.quality.at<T>(0, image_, points[i]) = rules_.quality(metrics[i], best.metric, best.overlap);
    }
  }

  struct Best {
    T metric, overlap;
  };

  const MatchAlignedArgs& args_;
  const PointGroups<T>& groups_;
  const Alignment<T> rules_;
  const int64_t point_count_;
  int64_t image_, picked_count_;
  int64_t* matches_;
  Buffer<int32_t> candidates_, picked_;
  Buffer<T> scores_;  // and then their metrics
  Buffer<Key<T>> keys_;
  Buffer<Key<T>> holders_;  // for each point, the (overlap, box) that holds it best so far
  Buffer<Best> bests_;
};

template <class T>
void match_aligned_in(const MatchAlignedArgs& args, int threads) {
  const int64_t images = args.scores.size[0], points = args.scores.size[1];
  if (images == 0 || points == 0) return;
  const PointGroups<T> groups(Matrix<T>(args.points, 0));
  const int64_t boxes = args.targets.boxes.size[0] * args.targets.boxes.size[1];
  for_items(images, threads_for(points * (0.3 * images + 0.1 * boxes), threads),
            [&] { return Aligner<T>(args, groups); });
}

}  // namespace

void match_aligned(const MatchAlignedArgs& args, Context& context) {
  (any_float64(args.quality) ? match_aligned_in<double> : match_aligned_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
