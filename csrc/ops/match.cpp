// A thread owns an image, or in a small batch a stretch of its priors. Each box visits only the groups of priors whose
// IoU bound can matter to it.
#include "ops/match.h"

#include <algorithm>
#include <vector>

#include "cpu/ops.h"
#include "cpu/prior_groups.h"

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
        ignore_threshold_(args.ignore_threshold) {
    leaders_.zeros(priors.group_count);
    touched_.zeros(priors.block_count);
    if (args.force == Force::ties) tied_.zeros(priors.group_count);
  }

  void operator()(int64_t image) {
    out_ = &args_.out.at<int64_t>(0, image, 0);
    static_assert(kBackground == -1);
    std::memset(out_, 0xff, priors_.prior_count * sizeof(int64_t));
    read_boxes(Matrix<T>::ground_truth(args_.targets, image));
    if (boxes_.empty()) return;

    meet_priors();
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

  // Blocks of priors that stay in the cache while every box visits them.
  static constexpr int64_t kStretch = 16384 / (kWidth * kWidth);

  // A box's best prior, if iou > 0.
  struct Claim {
    T iou;
    int32_t prior;

    void improve(const Claim& other) {
      if (other.iou > iou || (other.iou == iou && other.prior < prior)) *this = other;
    }
  };

  // A usable box.
  struct Claimant : Claim {
    MeasuredBox<T> box;
    int32_t index;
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
      if (is_usable(box)) boxes_.push_back({{0, 0}, measure(box), index});
    }
  }

  // `best` holds a group where Leaders has a box.
  static SSD_SHARED Claim best_of(const Leaders& best) {
    const T top = reduce_max(best.iou);
    const IntVec<T> priors = best.box * kWidth + lane_numbers<Int<T>>();
    return {top,
            static_cast<int32_t>(reduce_min(best.iou == top ? priors : splat(std::numeric_limits<Int<T>>::max())))};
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

  SSD_SHARED void meet_stretch(int32_t position, int64_t begin, int64_t end, Claim& claim) {
    const MeasuredBox<V> box = splat_box(boxes_[position].box);
    V bounds[kStretch];
    Leaders best = {};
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
    claim.improve(best_of(best));
    if (claim.iou >= ignore_threshold_) return;
    const auto unvisited = [&](int64_t block) {
      return bounds[block - begin] < ignore_threshold_ ? bounds[block - begin] : V{};
    };
    claim.improve(search(begin, end, claim.iou, unvisited, [&](int64_t group) { return iou(priors_[group], box); }));
  }

  // The best of overlap(group) in these blocks, if it reaches `floor`.
  template <class Bound, class Overlap>
  static SSD_SHARED Claim search(int64_t begin, int64_t end, T floor, const Bound& bound, const Overlap& overlap) {
    Leaders best = {};
    for (int64_t block = begin; block < end; ++block) {
      const Lanes groups = reaching(bound(block), floor);
      if (!groups) continue;
      for_each_lane(groups, [&](int lane) { best.challenge(overlap(block * kWidth + lane), block * kWidth + lane); });
      floor = max(floor, reduce_max(best.iou));
    }
    return best_of(best);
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

  // Moves the box's claim to its best prior among those whose leader it beats.
  void claim_again(Claimant& claimant) {
    const MeasuredBox<V> box = splat_box(claimant.box);
    const Int<T> position = position_of(claimant);
    const auto bound = [&](int64_t block) { return priors_.iou_bound(block, box); };
    static_cast<Claim&>(claimant) = search(0, priors_.block_count, 0, bound, [&](int64_t group) {
      const Leaders& holders = leaders_[group];
      const V overlap = iou(priors_[group], box), if_tied = holders.box > position ? overlap : V{};
      return overlap > holders.iou ? overlap : overlap == holders.iou ? if_tied : V{};
    });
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
        claim_again(*suitor);
      }
    }
    for (const Claimant& claimant : boxes_) leaders_[claimant.prior / kWidth] = Leaders{};
  }

  void mark_ties(const Claimant& claimant) {
    if (claimant.iou == 0 || claimant.iou >= threshold_) return;  // such priors have their best box already
    const MeasuredBox<V> box = splat_box(claimant.box);
    for (int64_t block = 0; block < priors_.block_count; ++block) {
      for_each_lane(reaching(priors_.iou_bound(block, box), claimant.iou), [&](int lane) {
        const int64_t group = block * kWidth + lane;
        const Lanes tied = lanes_of(iou(priors_[group], box) == claimant.iou);
        if (tied && !tied_[group]) tied_groups_.push_back(group);
        tied_[group] |= tied;
      });
    }
  }

  void give_tied_priors_their_best() {
    for (const Claimant& claimant : boxes_) mark_ties(claimant);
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
  const int threads_;
  const T threshold_, ignore_threshold_;
  int64_t* out_ = nullptr;
  std::vector<Claimant> boxes_;
  std::vector<Claimant*> order_;
  std::vector<int64_t> tied_groups_;
  Buffer<Leaders> leaders_;
  Buffer<Lanes> touched_, tied_;
  Buffer<Claim> claims_;
};

template <class T>
void match_in(const MatchArgs& args, int threads) {
  const int64_t images = args.out.size[1], prior_count = args.out.size[2];
  if (images == 0 || prior_count == 0) return;
  prefer_huge_pages(args.out.data, images * prior_count * sizeof(int64_t));
  const PriorGroups<T> priors(Matrix<T>(args.priors, 0), threads);
  const double box_count = args.targets.boxes.size[0] * args.targets.boxes.size[1];
  const ThreadSplit split(images, threads_for(prior_count * (images * 0.2 + box_count * 0.05), threads));
  for_items(images, split.across, [&] { return ImageMatcher<T>(args, priors, split.within); });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes) ? match_in<double> : match_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
