// A thread owns an image, or in a small batch a stretch of its priors. Each box visits only the groups of priors whose
// IoU bound can matter to it.
#include "ops/match.h"

#include <vector>

#include "cpu/conventions.h"
#include "cpu/ops.h"
#include "cpu/pairing.h"

namespace ssd::SSD_ISA {
namespace {

template <class T>
class ImageMatcher {
 public:
  ImageMatcher(const MatchArgs& args, const PriorGroups<T>& priors, int threads)
      : args_(args),
        priors_(priors),
        threads_(threads),
        threshold_(args.threshold),
        ignore_threshold_(args.ignore_threshold),
        least_forcing_iou_(least_forcing_iou<T>(args)),
        pairing_(priors, least_forcing_iou_) {
    leaders_.zeros(priors.group_count);
    touched_.zeros(priors.block_count);
    if (args.force == Force::ties || args.ignore_regions.boxes.size[1]) marks_.zeros(priors.group_count);
  }

  void operator()(int64_t image) {
    out_ = &args_.out.at<int64_t>(0, image, 0);
    static_assert(kBackground == -1);
    std::memset(out_, 0xff, priors_.prior_count * sizeof(int64_t));
    // Each step overrides those before it.
    if (args_.ignore_regions.boxes.size[1]) ignore_inside(Matrix<T>::ground_truth(args_.ignore_regions, image));
    read_boxes(Matrix<T>::ground_truth(args_.targets, image));
    if (boxes_.empty()) return;
    meet_priors();
    apply_thresholds();
    if (args_.force != Force::none) force_matches();
  }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  // Blocks of priors that stay in the cache while every box visits them.
  static constexpr int64_t kStretch = 16384 / (kWidth * kWidth);

  void read_boxes(const Matrix<T>& rows) {
    boxes_.clear();
    for (int32_t index = 0; index < rows.rows(); ++index) {
      const Box<T> box = rows.box(index);
      if (is_usable(box)) boxes_.push_back({{0, 0}, measure(box), index});
    }
  }

  // Finds each prior's leader, where that may reach a threshold, and each box's claim.
  void meet_priors() {
    const int64_t count = boxes_.size(), stretches = divide_up(priors_.block_count, kStretch);
    const int shares = min<int64_t>(threads_for(count * priors_.prior_count * 0.02, threads_), stretches);
    claims_.zeros(shares * count);
    in_parallel(shares, [&](int share, int) {
      for (int64_t stretch = share; stretch < stretches; stretch += shares) {
        const int64_t begin = stretch * kStretch, end = min(begin + kStretch, priors_.block_count);
        for (int32_t position = 0; position < count; ++position) {
          meet_stretch(position, begin, end, claims_[share * count + position]);
        }
      }
    });
    for (int64_t i = 0; i < shares * count; ++i) boxes_[i % count].improve(claims_[i]);
  }

  SSD_SHARED void meet_stretch(int32_t position, int64_t begin, int64_t end, Claim<T>& claim) {
    const MeasuredBox<V> box = splat_box(boxes_[position].box);
    V bounds[kStretch];
    Leaders<T> best = {};
    for (int64_t block = begin; block < end; ++block) {
      const Lanes groups = reaching(bounds[block - begin] = priors_.iou_bound(block, box), ignore_threshold_);
      touched_[block] |= groups;
      for_each_lane(groups, [&](int lane) {
        const int64_t group = block * kWidth + lane;
        const V overlap = iou(priors_[group], box);
        leaders_[group].challenge(overlap, position), best.challenge(overlap, group);
      });
    }
    if (args_.force == Force::none) return;
    claim.improve(best.best());
    if (claim.iou >= ignore_threshold_) return;
    const auto unvisited = [&](int64_t block) {
      return bounds[block - begin] < ignore_threshold_ ? bounds[block - begin] : V{};
    };
    claim.improve(
        search_blocks(begin, end, claim.iou, unvisited, [&](int64_t group) { return iou(priors_[group], box); }));
  }

  void apply_thresholds() {
    // At a threshold of 0 even priors that overlap nothing are taken, by the first box.
    const bool is_everyone = ignore_threshold_ == 0;
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      const Lanes touched = std::exchange(touched_[block], 0);
      for_each_lane(is_everyone ? first_lanes<T>(priors_.group_count - block * kWidth) : touched, [&](int lane) {
        const int64_t group = block * kWidth + lane;
        const Leaders<T> leaders = std::exchange(leaders_[group], Leaders<T>{});
        const Lanes usable = lanes_of(priors_[group].x2 > priors_[group].x1);
        for_each_lane(lanes_of(leaders.iou >= ignore_threshold_) & usable, [&](int prior) {
          out_[group * kWidth + prior] =
              leaders.iou[prior] >= threshold_ ? boxes_[leaders.number[prior]].index : kIgnored;
        });
      });
    }
  }

  void force_matches() {
    for (Claimant<T>& claimant : boxes_) {
      if (claimant.iou < least_forcing_iou_) claimant.iou = 0;
    }
    if (args_.force == Force::bipartite) return pairing_.pair_off(boxes_, out_);
    for (const Claimant<T>& claimant : boxes_) {
      if (claimant.iou == 0) continue;
      if (args_.force == Force::argmax) {
        out_[claimant.prior] = claimant.index;
      } else if (args_.force == Force::argmax_all) {
        for_each_tie(claimant, [&](int64_t group, Lanes tied) {
          for_each_lane(tied, [&](int lane) { out_[group * kWidth + lane] = claimant.index; });
        });
      } else if (claimant.iou < threshold_) {  // otherwise its priors have their best box already
        for_each_tie(claimant, [&](int64_t group, Lanes tied) { mark(group, tied); });
      }
    }
    take_marks([&](int64_t group, Lanes tied) {
      Leaders<T> best = {};
      for (const Claimant<T>& claimant : boxes_)
        best.challenge(iou(priors_[group], splat_box(claimant.box)), claimant.index);
      for_each_lane(tied, [&](int lane) { out_[group * kWidth + lane] = best.number[lane]; });
    });
  }

  // Calls visit(group, lanes) for the priors that tie for the box's best IoU.
  template <class Visit>
  void for_each_tie(const Claimant<T>& claimant, Visit visit) const {
    const MeasuredBox<V> box = splat_box(claimant.box);
    priors_.for_each_reaching(box, claimant.iou, claimant.prior,
                              [&](int64_t group) { visit(group, lanes_of(iou(priors_[group], box) == claimant.iou)); });
  }

  void ignore_inside(const Matrix<T>& regions) {
    for (int64_t index = 0; index < regions.rows(); ++index) {
      if (!is_usable(regions.box(index))) continue;
      const MeasuredBox<V> region = splat_box(measure(regions.box(index)));
      priors_.for_each_reaching(
          region, 0, 0, [&](int64_t group) { mark(group, lanes_of(is_mostly_inside(priors_[group], region))); });
    }
    take_marks([&](int64_t group, Lanes inside) {
      for_each_lane(inside, [&](int lane) { out_[group * kWidth + lane] = kIgnored; });
    });
  }

  // Priors are marked first, so that each is dealt with once, however many boxes mark it.
  void mark(int64_t group, Lanes lanes) {
    if (lanes && !marks_[group]) marked_groups_.push_back(group);
    marks_[group] |= lanes;
  }

  template <class Visit>
  void take_marks(Visit visit) {
    for (const int64_t group : marked_groups_) visit(group, std::exchange(marks_[group], 0));
    marked_groups_.clear();
  }

  const MatchArgs& args_;
  const PriorGroups<T>& priors_;
  const int threads_;
  const T threshold_, ignore_threshold_, least_forcing_iou_;
  Pairing<T> pairing_;
  int64_t* out_ = nullptr;
  std::vector<Claimant<T>> boxes_;
  std::vector<int64_t> marked_groups_;
  Buffer<Leaders<T>> leaders_;  // each prior's best box, as a position in boxes_; all zero between images
  Buffer<Lanes> touched_, marks_;
  Buffer<Claim<T>> claims_;
};

template <class T>
void match_in(const MatchArgs& args, int threads) {
  const int64_t images = args.out.size[1], prior_count = args.out.size[2];
  if (images == 0 || prior_count == 0) return;
  Conventions<T>::check(args.priors, args.targets.boxes);
  prefer_huge_pages(args.out.data, images * prior_count * sizeof(int64_t));
  const bool shares_priors = args.priors.stride[0] == 0;
  const double box_count = args.targets.boxes.size[0] * args.targets.boxes.size[1];
  const double work = prior_count * (images * (shares_priors ? 0.2 : 0.8) + box_count * 0.05);
  const ThreadSplit split(images, threads_for(work, threads));
  if (shares_priors) {
    const PriorGroups<T> priors(Matrix<T>(args.priors, 0), threads);
    return for_items(images, split.across, [&] { return ImageMatcher<T>(args, priors, split.within); });
  }
  for_items(images, split.across, [&] {
    return [&](int64_t image) {
      const PriorGroups<T> priors(Matrix<T>(args.priors, image), split.within);
      ImageMatcher<T>(args, priors, split.within)(image);
    };
  });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes, args.ignore_regions.boxes) ? match_in<double>
                                                                           : match_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
