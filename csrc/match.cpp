// A thread owns an image. Each box visits only the groups of priors whose IoU bound can matter to it.
#include "match.h"

#include <algorithm>
#include <vector>

#include "cpu/ops.h"
#include "cpu/prior_groups.h"

namespace ssd::SSD_ISA {
namespace {

template <class T>
class ImageMatcher {
 public:
  ImageMatcher(const MatchArgs& args, const PriorGroups<T>& priors)
      : args_(args), priors_(priors), threshold_(args.threshold), ignore_threshold_(args.ignore_threshold) {
    leaders_.zeros(priors.group_count);
    touched_.zeros(priors.block_count);
    bounds_.reserve(priors.block_count);
    if (args.force == Force::ties) tied_.zeros(priors.group_count);
  }

  void operator()(int64_t image) {
    out_ = &args_.out.at<int64_t>(0, image, 0);
    static_assert(kBackground == -1);
    std::memset(out_, 0xff, priors_.prior_count * sizeof(int64_t));
    read_boxes(Matrix<T>::ground_truth(args_.targets, image));
    if (boxes_.empty()) return;

    for (Claimant& claimant : boxes_) {
      const T best_seen = offer_to_priors(claimant);
      if (args_.force == Force::none || (args_.force == Force::ties && best_seen >= threshold_ && best_seen > 0))
        continue;
      find_best_prior<false>(claimant, best_seen);
      if (args_.force == Force::ties) mark_ties(claimant);
    }
    apply_thresholds();
    if (args_.force == Force::bipartite) pair_off();
    if (args_.force == Force::ties) give_tied_priors_their_best();
    if (args_.force == Force::bipartite || args_.force == Force::argmax) {
      for (const Claimant& claimant : boxes_) {
        if (claimant.iou > 0) out_[claimant.prior] = claimant.index;
      }
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  // A usable box, and the prior that it claims if iou > 0.
  struct Claimant {
    MeasuredBox<T> box;
    int32_t index;
    T iou;
    int32_t prior;
  };

  // For each prior of a group, the best box so far, as a position in boxes_. All zero between uses.
  struct Leaders {
    V iou;
    IntVec<T> box;

    SSD_SHARED void challenge(V rival_iou, int32_t rival) {
      box = rival_iou > iou ? splat<Int<T>>(rival) : box;
      iou = max(rival_iou, iou);
    }
  };

  int32_t position_of(const Claimant& claimant) const { return &claimant - boxes_.data(); }

  static SSD_SHARED Lanes reaching(V bounds, T floor) {
    return lanes_of(bounds >= max(floor, std::numeric_limits<T>::min()));
  }

  void read_boxes(const Matrix<T>& rows) {
    boxes_.clear();
    for (int32_t index = 0; index < rows.rows(); ++index) {
      const Box<T> box = rows.box(index);
      if (is_usable(box)) boxes_.push_back({measure(box), index, 0, 0});
    }
  }

  // Lets the box lead the priors where it may reach a threshold. Leaves its bounds in bounds_, and returns the best IoU
  // that it met.
  T offer_to_priors(const Claimant& claimant) {
    const MeasuredBox<V> box = splat_box(claimant.box);
    const int32_t position = position_of(claimant);
    V best = {};
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      const Lanes groups = reaching(bounds_[block] = priors_.iou_bound(block, box), ignore_threshold_);
      touched_[block] |= groups;
      for_each_lane(groups, [&](int lane) {
        const V overlap = iou(priors_[block * kWidth + lane], box);
        leaders_[block * kWidth + lane].challenge(overlap, position);
        best = max(best, overlap);
      });
    }
    return reduce_max(best);
  }

  void apply_thresholds() {
    // At a threshold of 0 even priors that overlap nothing are taken, by the first box.
    const bool is_everyone = ignore_threshold_ == 0;
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      const Lanes touched = std::exchange(touched_[block], 0);
      for_each_lane(is_everyone ? first_lanes<T>(priors_.group_count - block * kWidth) : touched, [&](int lane) {
        const int64_t group = block * kWidth + lane;
        const Leaders leaders = std::exchange(leaders_[group], Leaders{});
        const Lanes usable = lanes_of(priors_[group].x2 > priors_[group].x1);
        for_each_lane(lanes_of(leaders.iou >= ignore_threshold_) & usable, [&](int prior) {
          out_[group * kWidth + prior] = leaders.iou[prior] >= threshold_ ? boxes_[leaders.box[prior]].index : kIgnored;
        });
      });
    }
  }

  // The box's best prior, given that it reaches `floor`. If kContested, only among priors whose leader it beats, and
  // bounds_ is not its own.
  template <bool kContested>
  void find_best_prior(Claimant& claimant, T floor) {
    const MeasuredBox<V> box = splat_box(claimant.box);
    const Int<T> position = position_of(claimant);
    Leaders best = {};  // whose `box` is a group here
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      const Lanes groups = reaching(kContested ? priors_.iou_bound(block, box) : bounds_[block], floor);
      if (!groups) continue;
      for_each_lane(groups, [&](int lane) {
        const int64_t group = block * kWidth + lane;
        V overlap = iou(priors_[group], box);
        if constexpr (kContested) {
          const Leaders& holders = leaders_[group];
          const V if_tied = holders.box > position ? overlap : V{};
          overlap = overlap > holders.iou ? overlap : overlap == holders.iou ? if_tied : V{};
        }
        best.challenge(overlap, group);
      });
      floor = max(floor, reduce_max(best.iou));
    }
    claimant.iou = reduce_max(best.iou);
    const IntVec<T> priors = best.box * kWidth + lane_numbers<Int<T>>();
    claimant.prior = reduce_min(best.iou == claimant.iou ? priors : splat(std::numeric_limits<Int<T>>::max()));
  }

  // Deferred acceptance: a box takes its best prior among those whose holder it beats, and the holder tries again.
  // Since both sides rank by the same IoU, this ends in the greedy pairing, without rescanning every loser after every
  // pair.
  void pair_off() {
    order_.clear();
    for (Claimant& claimant : boxes_) order_.push_back(&claimant);
    std::sort(order_.begin(), order_.end(),
              [](const Claimant* a, const Claimant* b) { return a->iou != b->iou ? a->iou > b->iou : a < b; });
    for (Claimant* suitor : order_) {
      while (suitor->iou > 0) {
        Leaders& holders = leaders_[suitor->prior / kWidth];
        const int lane = suitor->prior % kWidth;
        const T held = holders.iou[lane];
        Claimant* holder = &boxes_[holders.box[lane]];
        if (suitor->iou > held || (suitor->iou == held && suitor < holder)) {
          holders.iou[lane] = suitor->iou, holders.box[lane] = position_of(*suitor);
          if (held == 0) break;
          suitor = holder;
        }
        find_best_prior<true>(*suitor, 0);
      }
    }
    for (const Claimant& claimant : boxes_) leaders_[claimant.prior / kWidth] = Leaders{};
  }

  void mark_ties(const Claimant& claimant) {
    if (claimant.iou == 0) return;
    const MeasuredBox<V> box = splat_box(claimant.box);
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      for_each_lane(reaching(bounds_[block], claimant.iou), [&](int lane) {
        const int64_t group = block * kWidth + lane;
        const Lanes tied = lanes_of(iou(priors_[group], box) == claimant.iou);
        if (tied && !tied_[group]) tied_groups_.push_back(group);
        tied_[group] |= tied;
      });
    }
  }

  void give_tied_priors_their_best() {
    for (const int64_t group : tied_groups_) {
      Leaders best = {};
      for (const Claimant& claimant : boxes_)
        best.challenge(iou(priors_[group], splat_box(claimant.box)), claimant.index);
      for_each_lane(std::exchange(tied_[group], 0), [&](int lane) { out_[group * kWidth + lane] = best.box[lane]; });
    }
    tied_groups_.clear();
  }

  const MatchArgs& args_;
  const PriorGroups<T>& priors_;
  const T threshold_, ignore_threshold_;
  int64_t* out_ = nullptr;
  std::vector<Claimant> boxes_;
  std::vector<Claimant*> order_;
  std::vector<int64_t> tied_groups_;
  Buffer<Leaders> leaders_;
  Buffer<Lanes> touched_, tied_;
  Buffer<V> bounds_;
};

template <class T>
void match_in(const MatchArgs& args, int threads) {
  const int64_t images = args.out.size[1], prior_count = args.out.size[2];
  if (images == 0 || prior_count == 0) return;
  prefer_huge_pages(args.out.data, images * prior_count * sizeof(int64_t));
  const PriorGroups<T> priors(Matrix<T>(args.priors, 0), threads);
  const double box_count = args.targets.boxes.size[0] * args.targets.boxes.size[1];
  for_items(images, threads_for(prior_count * (images * 0.2 + box_count * 0.05), threads),
            [&] { return ImageMatcher<T>(args, priors); });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes) ? match_in<double> : match_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
