// Matching in two launches, with no IoU matrix. An image's priors are cut into slices. The first launch applies the
// thresholds and notes each box's best prior in each slice. The second gives boxes priors of their own; a box that
// loses a contest searches one slice again, not the image.
#include <climits>

#include "cuda/collectives.h"
#include "cuda/images.h"
#include "cuda/keys.h"
#include "cuda/ops.h"
#include "cuda/sort.h"

namespace ssd::cuda {
namespace {

// Priors that a block of the first launch holds at a time.
constexpr int kTile = 128;
// More slices keep more warps busy, but each costs a key per box. The budget applies between the two limits.
constexpr int64_t kFewestSlices = 64, kMostSlices = 2048, kKeyBudget = 1 << 22;
// While boxes are paired, a prior's result is kHeld + box if that box has claimed it.
constexpr int64_t kHeld = int64_t{1} << 32;

template <class Real>
struct Matching {
  View priors;
  bool packed;
  Real threshold, ignore_threshold, least_forcing_iou;
  Force force;
  int prior_count, slice_size, slices;
  int64_t* out;
  Key<Real>* slice_bests;  // [boxes, slices] (IoU, prior), or 0 if none could be forced
  int* claims;             // [boxes] the prior that each claimed last, or -1, for "bipartite"
  Key<Real>* turns;        // [boxes, 2] (best IoU, box), and room to sort them, for "bipartite"
  int* best_boxes;         // [B, P], for "ties"

  SSD_DEVICE Box<Real> prior(int64_t image, int index) const { return load_box<Real>(priors, packed, image, index); }
  SSD_DEVICE int slice_end(int slice) const { return lesser(prior_count, (slice + 1) * slice_size); }
  SSD_DEVICE Key<Real>* bests_of(const Truth& truth, int box) const {
    return slice_bests + (truth.ordinal + box) * slices;
  }
};

template <class Real>
SSD_DEVICE MeasuredBox<Real> with_area(const Box<Real>& box) {
  return {box.x1, box.y1, box.x2, box.y2, (box.x2 - box.x1) * (box.y2 - box.y1)};
}

// A warp's part of a tile in its registers, kPerLane priors to a lane, with the best box so far for each.
template <class Real, int kPerLane>
class Tile {
 public:
  static constexpr int kThreads = kTile / kPerLane;

  SSD_DEVICE Tile(const Matching<Real>& job, int64_t image, int start) : first_(start + thread_index()) {
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      const Box<Real> prior = job.prior(image, lesser(index(k), job.prior_count - 1));
      const bool usable = is_usable(prior);
      // An unusable prior is turned inside out, so that it meets no box and adds nothing to the hull.
      priors_[k] = with_area(usable ? prior : Box<Real>{INFINITY, INFINITY, -INFINITY, -INFINITY});
      best_iou_[k] = usable ? 0 : -1, best_box_[k] = -1, unmatched_[k] = kBackground;
    }
  }

  SSD_DEVICE int first_in_warp() const { return first_ - lane_index(); }

  SSD_DEVICE void find_hull() {
    const auto join = [](const Box<Real>& a, const Box<Real>& b) -> Box<Real> {
      return {std::fmin(a.x1, b.x1), std::fmin(a.y1, b.y1), std::fmax(a.x2, b.x2), std::fmax(a.y2, b.y2)};
    };
    const auto corners = [&](int k) -> Box<Real> {
      return {priors_[k].x1, priors_[k].y1, priors_[k].x2, priors_[k].y2};
    };
    hull_ = corners(0);
#pragma unroll
    for (int k = 1; k < kPerLane; ++k) hull_ = join(hull_, corners(k));
    hull_ = warp_reduce(hull_, join);
  }

  // Each lane brings one box. Calls `visit(lane, box)` for the `usable` lanes whose boxes touch the hull.
  template <class Visit>
  SSD_DEVICE void for_each_near(const Box<Real>& box, unsigned usable, Visit visit) const {
    const bool touches = (box.x1 < hull_.x2) & (box.x2 > hull_.x1) & (box.y1 < hull_.y2) & (box.y2 > hull_.y1);
    const MeasuredBox<Real> own = with_area(box);
    for (unsigned near = usable & ballot(touches); near; near &= near - 1) {
      const int lane = __ffs(near) - 1;
      visit(lane, from_lane(own, lane));
    }
  }

  // Shows a box to this lane's priors, and gives its best among them.
  SSD_DEVICE Real meet(const MeasuredBox<Real>& box, int number, int& best_prior) {
    Real top = 0;
    best_prior = first_;
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (intersection(box, priors_[k]) > 0) {
        const Real overlap = iou(box, priors_[k]);
        if (overlap > best_iou_[k]) best_iou_[k] = overlap, best_box_[k] = number;
        if (k == 0 || overlap > top) top = overlap, best_prior = index(k);
      }
    }
    return top;
  }

  SSD_DEVICE void ignore_inside(const MeasuredBox<Real>& region) {
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (is_mostly_inside(priors_[k], region)) unmatched_[k] = kIgnored;
    }
  }

  // A usable prior that overlaps nothing has IoU 0 with every usable box, which a threshold of 0 accepts.
  SSD_DEVICE void write(const Matching<Real>& job, int64_t image, int first_usable_box) const {
    const int64_t row = image * job.prior_count + first_;
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (index(k) >= job.prior_count) break;
      const int box = greater(best_box_[k], first_usable_box);
      const Real overlap = box < 0 ? -1 : best_iou_[k];
      job.out[row + k * kThreads] = overlap >= job.threshold          ? box
                                    : overlap >= job.ignore_threshold ? kIgnored
                                                                      : unmatched_[k];
      if (job.force == Force::ties) job.best_boxes[row + k * kThreads] = box;
    }
  }

 private:
  // Past the end, a lane holds a copy of the last prior, which loses every tie to the original.
  SSD_DEVICE int index(int k) const { return first_ + k * kThreads; }

  int first_;
  MeasuredBox<Real> priors_[kPerLane];
  Real best_iou_[kPerLane];
  int best_box_[kPerLane], unmatched_[kPerLane];
  Box<Real> hull_{-INFINITY, -INFINITY, INFINITY, INFINITY};
};

template <class Real>
struct WarpBests {
  Key<Real> of[kTile / kWarp][kWarp];
};

// Shows the tile up to 32 boxes, one from each lane. Gives the first warp each box's best prior in the tile, or 0.
template <class Real, int kPerLane>
SSD_DEVICE Key<Real> meet_boxes(const Matching<Real>& job, Tile<Real, kPerLane>& tile, const Box<Real>& own,
                                unsigned usable, int first_box) {
  Real own_iou = 0;
  int own_prior = 0;
  tile.for_each_near(own, usable, [&](int lane, const MeasuredBox<Real>& box) {
    int prior;
    const Real overlap = tile.meet(box, first_box + lane, prior);
    if (!ballot(overlap >= job.least_forcing_iou)) return;
    const Real top = warp_reduce(overlap, [](Real a, Real b) { return std::fmax(a, b); });
    prior = kPerLane == 1 ? ballot(overlap == top) : warp_reduce(overlap == top ? prior : INT_MAX, Least{});
    if (lane == lane_index()) own_iou = top, own_prior = prior;
  });
  // With one prior to a lane, `own_prior` is the set of lanes that tie.
  if (kPerLane == 1) own_prior = tile.first_in_warp() + __ffs(own_prior) - 1;
  Key<Real> best = own_iou > 0 ? make_key(own_iou, own_prior) : 0;

  constexpr int kWarps = Tile<Real, kPerLane>::kThreads / kWarp;
  if constexpr (kWarps > 1) {
    auto& bests = shared<WarpBests<Real>>();
    __syncthreads();
    bests.of[warp_index()][lane_index()] = best;
    __syncthreads();
    if (warp_index() == 0) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) best = greater(best, bests.of[warp][lane_index()]);
    }
  }
  return best;
}

// A block owns one slice of one image. Each warp fetches 32 boxes at a time, and passes round those near its priors.
// With one prior to a lane, the largest priors' warps, which meet every box, finish soonest. With four, there is less
// work in all.
template <class Real, int kPerLane>
__global__ void __launch_bounds__(kTile / kPerLane, kNarrowBlocks<Real>)
    scan_slices(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images,
                const __grid_constant__ ImageGroup ignored) {
  constexpr int kFewBoxes = 2;  // cheaper to meet than to rule out
  const unsigned member = blockIdx.x / job.slices;
  const Truth truth = images[member];
  const int slice = blockIdx.x - member * job.slices, slice_start = slice * job.slice_size;

  int start = slice_start;
  do {
    Tile<Real, kPerLane> tile(job, truth.image, start);
    if (truth.count > kFewBoxes) tile.find_hull();
    int first_usable_box = -1;
    for (int first = 0; first < truth.count; first += kWarp) {
      const int own = first + lane_index();
      const Box<Real> box = truth.box<Real>(lesser(own, truth.count - 1));
      const unsigned usable = ballot(is_usable(box) & (own < truth.count));
      Key<Real> best = 0;
      if (usable) {
        if (first_usable_box < 0) first_usable_box = first + __ffs(usable) - 1;
        best = meet_boxes(job, tile, box, usable, first);
      }
      if (warp_index() == 0 && job.force != Force::none && own < truth.count) {
        Key<Real>& noted = job.bests_of(truth, own)[slice];
        if (start == slice_start || (best != 0 && best > noted)) noted = best;
      }
    }
    if (ignored.boxes.size[1] > 0) {
      const Truth regions = ignored[member];
      for (int first = 0; first < regions.count; first += kWarp) {
        const Box<Real> region = regions.box<Real>(lesser(first + lane_index(), regions.count - 1));
        tile.for_each_near(region, ballot(is_usable(region) && first + lane_index() < regions.count),
                           [&](int, const MeasuredBox<Real>& near) { tile.ignore_inside(near); });
      }
    }
    tile.write(job, truth.image, first_usable_box);
  } while ((start += kTile) < job.slice_end(slice));
}

// What one warp does for one box in the second launch.
template <class Real>
class Claimant {
 public:
  SSD_DEVICE Claimant(const Matching<Real>& job, const Truth& truth, int index)
      : job_(job),
        truth_(truth),
        index_(index),
        bests_(job.bests_of(truth, index)),
        out_(job.out + truth.image * job.prior_count) {}

  SSD_DEVICE Key<Real> best() const {
    Key<Real> top = 0;
#pragma unroll 1
    for (int slice = lane_index(); slice < job_.slices; slice += kWarp) top = greater(top, bests_[slice]);
    return warp_reduce(top, Greatest{});
  }

  // Some lane calls `visit(prior)` for the box's best prior, and except under "argmax" for each that ties with it.
  template <class Visit>
  SSD_DEVICE void for_each_best(Visit visit) const {
    const Key<Real> top = best();
    if (top == 0) return;
    if (job_.force == Force::argmax) {
      if (lane_index() == 0) visit(index_of(top));
      return;
    }
    for (int first = 0; first < job_.slices; first += kWarp) {
      const int own = first + lane_index();
      unsigned tied = ballot(own < job_.slices && bests_[own] >> kIndexBits == top >> kIndexBits);
      for (; tied; tied &= tied - 1) {
        for_each_overlap(first + __ffs(tied) - 1, [&](int prior, Real overlap) {
          if (overlap == value_of<Real>(top)) visit(prior);
        });
      }
    }
  }

  // Takes the best prior that is free or held by a weaker claim. Returns the box that it displaced, or -1.
  // Claims on a prior only ever get stronger, so the notes on each slice remain upper bounds.
  SSD_DEVICE int propose() const {
    for (;;) {
      const Key<Real> top = best();
      if (lane_index() == 0) claim() = top ? index_of(top) : -1;
      if (top == 0) return -1;
      int displaced = -1;
      __syncwarp();  // with the fences in `take`, hands this box's notes to any warp that displaces it
      if (ballot(lane_index() == 0 && take(index_of(top), value_of<Real>(top), displaced))) {
        __syncwarp();
        return from_lane(displaced, 0);
      }

      const int slice = index_of(top) / job_.slice_size;
      Key<Real> next = 0;
      for_each_overlap(slice, [&](int prior, Real overlap) {
        const Key<Real> key = make_key(overlap, prior);
        if (key > next && key < top && beats(holder(prior), prior, overlap)) next = key;
      });
      next = warp_reduce(next, Greatest{});
      if (lane_index() == slice % kWarp) bests_[slice] = next;  // the lane that reads it in `best`
    }
  }

 private:
  SSD_DEVICE int& claim() const { return job_.claims[truth_.ordinal + index_]; }
  SSD_DEVICE int64_t holder(int prior) const { return *static_cast<volatile int64_t*>(out_ + prior); }

  template <class Visit>
  SSD_DEVICE void for_each_overlap(int slice, Visit visit) const {
    const MeasuredBox<Real> box = with_area(truth_.box<Real>(index_));
#pragma unroll 1
    for (int index = slice * job_.slice_size + lane_index(); index < job_.slice_end(slice); index += kWarp) {
      const Box<Real> prior = job_.prior(truth_.image, index);
      const Real overlap = iou(box, with_area(prior));
      if (overlap >= job_.least_forcing_iou && is_usable(prior)) visit(index, overlap);
    }
  }

  SSD_DEVICE bool beats(int64_t held, int prior, Real overlap) const {
    if (held < kHeld) return true;
    const int rival = held - kHeld;
    const Real to_beat = iou(with_area(truth_.box<Real>(rival)), with_area(job_.prior(truth_.image, prior)));
    return overlap > to_beat || (overlap == to_beat && index_ < rival);
  }

  SSD_DEVICE bool take(int prior, Real overlap, int& displaced) const {
    for (int64_t held = holder(prior); beats(held, prior, overlap);) {
      __threadfence_block();
      const int64_t found = atomicCAS(reinterpret_cast<unsigned long long*>(out_ + prior), held, kHeld + index_);
      if (found == held) {
        __threadfence_block();
        if (held >= kHeld) displaced = held - kHeld;
        return true;
      }
      held = found;
    }
    return false;
  }

  const Matching<Real>& job_;
  const Truth& truth_;
  int index_;
  Key<Real>* bests_;
  int64_t* out_;
};

// A block owns an image, and a warp one box at a time. Deferred acceptance: each box proposes, and so does any that it
// displaces. That ends in the greedy pairing in whatever order they go. Many boxes go best first, since alike ones
// would otherwise displace each other in long runs.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1)
    pair_boxes(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images) {
  constexpr int kFewBoxes = 128;
  const Truth truth = images[blockIdx.x];
  const auto propose = [&](int box) {
    while (box >= 0) box = Claimant<Real>(job, truth, box).propose();
  };
  if (truth.count <= kFewBoxes) {
    for (int box = warp_index(); box < truth.count; box += warp_count()) propose(box);
    __syncthreads();
  } else {
    Key<Real>* turns = job.turns + 2 * truth.ordinal;
    for (int box = warp_index(); box < truth.count; box += warp_count()) {
      const Key<Real> top = Claimant<Real>(job, truth, box).best();
      if (lane_index() == 0) turns[box] = make_key<Real>(top ? value_of<Real>(top) : 0, box);
    }
    __syncthreads();
    turns = block_merge_sort(turns, turns + truth.count, truth.count);
    block_append([&](auto next_turn) {
      for (int turn; (turn = from_lane<int>(lane_index() == 0 ? next_turn() : 0, 0)) < truth.count;) {
        propose(index_of(turns[turn]));
      }
    });
  }
  // Each box that still holds its prior leaves its plain index there.
  for (int box = thread_index(); box < truth.count; box += thread_count()) {
    const int prior = job.claims[truth.ordinal + box];
    if (prior >= 0) job.out[truth.image * job.prior_count + prior] = box;
  }
}

// The other rules, likewise. The later box wins a contest, so claimed priors are cleared and then take a maximum.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1)
    claim_priors(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images) {
  const Truth truth = images[blockIdx.x];
  const int64_t row = truth.image * job.prior_count;
  for (int box = warp_index(); box < truth.count; box += warp_count()) {
    Claimant<Real>(job, truth, box).for_each_best([&](int prior) {
      job.out[row + prior] = job.force == Force::ties ? job.best_boxes[row + prior] : kBackground;
    });
  }
  if (job.force == Force::ties) return;
  __syncthreads();
  for (int box = warp_index(); box < truth.count; box += warp_count()) {
    Claimant<Real>(job, truth, box).for_each_best([&](int prior) {
      atomicMax(reinterpret_cast<long long*>(job.out + row + prior), static_cast<long long>(box));
    });
  }
}

template <class Real>
void run(const MatchArgs& args, Context& context) {
  const int64_t images = args.out.size[1], priors = args.out.size[2];
  if (images == 0 || priors == 0) return;
  const bool is_forcing = args.force != Force::none, is_pairing = args.force == Force::bipartite;
  const int64_t boxes = is_forcing ? args.targets.boxes.size[0] * args.targets.boxes.size[1] : 0;
  const int64_t most_slices = boxes ? std::clamp(kKeyBudget / boxes, kFewestSlices, kMostSlices) : priors;

  Matching<Real> job{args.priors,
                     is_packed(args.priors),
                     static_cast<Real>(args.threshold),
                     static_cast<Real>(args.ignore_threshold),
                     is_forcing ? least_forcing_iou<Real>(args) : INFINITY,
                     args.force};
  job.prior_count = priors;
  job.slice_size = ceil_div(priors, most_slices * kTile) * kTile;
  job.slices = ceil_div(priors, job.slice_size);
  job.out = args.out.as<int64_t>();
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.slice_bests, boxes * job.slices);
    take(job.claims, is_pairing ? boxes : 0);
    take(job.turns, is_pairing ? 2 * boxes : 0);
    take(job.best_boxes, args.force == Force::ties ? images * priors : 0);
  });
  const int threads = doubled_to(lesser(priors, args.targets.boxes.size[1] * kWarp), kWarp, kWideBlock<Real>);
  for_each_group(args.targets, args.ignore_regions, images, [&](const ImageGroup& group, const ImageGroup& ignored) {
    constexpr int64_t kEnoughWarps = 4096;  // to fill a large GPU
    const int64_t blocks = group.count * job.slices;
    if (blocks < kEnoughWarps) {
      gpu.launch(scan_slices<Real, 1>, blocks, kTile, job, group, ignored);
    } else {
      gpu.launch(scan_slices<Real, kTile / kWarp>, blocks, kWarp, job, group, ignored);
    }
    if (boxes > 0) gpu.launch(is_pairing ? pair_boxes<Real> : claim_priors<Real>, group.count, threads, job, group);
  });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes, args.ignore_regions.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
