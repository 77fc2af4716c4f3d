// Matching in two launches, with no IoU matrix. An image's priors are cut into slices. The first launch applies the
// thresholds and notes each box's best prior in each slice. The second gives boxes priors of their own; a box that
// loses a contest searches one slice again, not the image.
#include "cuda/ops.h"
#include "cuda/prior_tile.h"
#include "cuda/sort.h"

namespace ssd::cuda {
namespace {

// More slices keep more warps busy, but each costs a key per box. The budget applies between the two limits.
constexpr int64_t kFewestSlices = 64, kMostSlices = 2048, kKeyBudget = 1 << 22;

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

// A block owns one slice of one image.
template <class Real, int kPerLane>
__global__ void __launch_bounds__(kTilePriors / kPerLane, kNarrowBlocks<Real>)
    scan_slices(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images,
                const __grid_constant__ ImageGroup ignored) {
  const unsigned member = blockIdx.x / job.slices;
  const Truth truth = images[member];
  const int slice = blockIdx.x - member * job.slices, slice_start = slice * job.slice_size, end = job.slice_end(slice);
  int start = slice_start;
  do {
    PriorTile<Real, kPerLane> tile(start, end, [&](int index) { return job.prior(truth.image, index); });
    tile.meet(truth, [&](int box, Real overlap, int prior) {
      if (job.force == Force::none) return;
      const Key<Real> best = overlap >= job.least_forcing_iou ? make_key(overlap, prior) : 0;
      Key<Real>& noted = job.bests_of(truth, box)[slice];
      if (start == slice_start || (best != 0 && best > noted)) noted = best;
    });
    if (job.ignore_threshold == 0) tile.default_to_first_box(truth);
    if (ignored.boxes.size[1] > 0) tile.meet_regions(ignored[member]);

    const int64_t row = truth.image * job.prior_count + start + thread_index();
    tile.for_each_result(end, [&](int offset, Real overlap, int box, bool is_inside) {
      const bool is_ignored = (overlap >= job.ignore_threshold) | is_inside;
      job.out[row + offset] = overlap >= job.threshold ? box : is_ignored ? kIgnored : kBackground;
      if (job.force == Force::ties) job.best_boxes[row + offset] = box;
    });
  } while ((start += kTilePriors) < end);
}

// While boxes are paired, a claimed prior's result holds the claim: the IoU as a float, then the box. A stronger claim
// is a greater number, and any claim is greater than any plain result.
struct Bid {
  static SSD_DEVICE int64_t of(float overlap, int box) {
    return static_cast<int64_t>(__float_as_int(overlap) + 1) << 32 | static_cast<unsigned>(~box);
  }
  static SSD_DEVICE int box_in(int64_t result) { return result >> 32 > 0 ? ~static_cast<int>(result) : -1; }
};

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
      if (lane_index() == 0) job_.claims[truth_.ordinal + index_] = index_of(top);  // -1 if there is none
      if (top == 0) return -1;
      __syncwarp();  // with the fences in `take`, hands this box's notes to any warp that displaces it
      const int displaced = from_lane(lane_index() == 0 ? take(index_of(top), value_of<Real>(top)) : 0, 0);
      __syncwarp();
      if (displaced != index_) return displaced;

      const int slice = index_of(top) / job_.slice_size;
      Real next = 0;
      int next_prior = 0;
      for_each_overlap(slice, [&](int prior, Real overlap) {
        if (overlap > next && beats(holder(prior), prior, overlap)) next = overlap, next_prior = prior;
      });
      const Key<Real> key = warp_reduce(next >= job_.least_forcing_iou ? make_key(next, next_prior) : 0, Greatest{});
      if (lane_index() == slice % kWarp) bests_[slice] = key;  // the lane that reads it in `best`
    }
  }

 private:
  SSD_DEVICE int64_t holder(int prior) const { return *static_cast<volatile int64_t*>(out_ + prior); }

  // The IoU with an unusable prior may be NaN.
  template <class Visit>
  SSD_DEVICE void for_each_overlap(int slice, Visit visit) const {
    const MeasuredBox<Real> box = with_area(truth_.box<Real>(index_));
    const int end = job_.slice_end(slice);
#pragma unroll 1
    for (int index = slice * job_.slice_size + lane_index(); index < end; index += kWarp) {
      visit(index, iou(box, with_area(job_.prior(truth_.image, index))));
    }
  }

  SSD_DEVICE bool beats(int64_t held, int prior, Real overlap) const {
    const int64_t bid = Bid::of(overlap, index_);
    if (sizeof(Real) == 8 && bid >> 32 == held >> 32) {  // as floats, the two IoUs are the same
      const Real to_beat =
          iou(with_area(truth_.box<Real>(Bid::box_in(held))), with_area(job_.prior(truth_.image, prior)));
      if (overlap != to_beat) return overlap > to_beat;
    }
    return bid > held;
  }

  // Gives the box that is left without this prior, which may be this one, or -1.
  SSD_DEVICE int take(int prior, Real overlap) const {
    for (int64_t held = holder(prior); beats(held, prior, overlap);) {
      __threadfence_block();
      const int64_t found =
          atomicCAS(reinterpret_cast<unsigned long long*>(out_ + prior), held, Bid::of(overlap, index_));
      if (found == held) {
        __threadfence_block();
        return Bid::box_in(held);
      }
      held = found;
    }
    return index_;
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

// More priors to a lane are less work in all, but hold up the warps with the largest priors, which meet every box. So
// they pay once there are warps enough to fill a large GPU for that long.
int priors_per_lane(int64_t blocks, int64_t most_boxes) {
  const int64_t enough_warps = 3072 + 384 * most_boxes;
  return doubled_to(ceil_div(blocks * (kTilePriors / kWarp), enough_warps), 1, kTilePriors / kWarp);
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
                     least_forcing_iou<Real>(args),
                     args.force};
  job.prior_count = priors;
  job.slice_size = ceil_div(priors, most_slices * kTilePriors) * kTilePriors;
  job.slices = ceil_div(priors, job.slice_size);
  job.out = args.out.as<int64_t>();
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.slice_bests, boxes * job.slices);
    take(job.claims, is_pairing ? boxes : 0);
    take(job.turns, is_pairing ? 2 * boxes : 0);
    take(job.best_boxes, args.force == Force::ties ? images * priors : 0);
  });
  for_each_group(args.targets, args.ignore_regions, images, [&](const ImageGroup& group, const ImageGroup& ignored) {
    const int64_t blocks = group.count * job.slices;
    const int per_lane = priors_per_lane(blocks, group.most_boxes());
    const auto scan = per_lane == 1   ? scan_slices<Real, 1>
                      : per_lane == 2 ? scan_slices<Real, 2>
                                      : scan_slices<Real, 4>;
    gpu.launch(scan, blocks, kTilePriors / per_lane, job, group, ignored);
    const int threads = doubled_to(lesser(priors, group.most_boxes() * kWarp), kWarp, kWideBlock<Real>);
    if (boxes > 0) gpu.launch(is_pairing ? pair_boxes<Real> : claim_priors<Real>, group.count, threads, job, group);
  });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes, args.ignore_regions.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
