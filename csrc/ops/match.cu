// Matching in two launches, with no IoU matrix. An image's priors are cut into slices. The first launch applies the
// thresholds and notes each box's best prior in each slice. The second gives boxes priors of their own; a box that
// loses a contest searches one slice again, not the image.
#include "cuda/collectives.h"
#include "cuda/images.h"
#include "cuda/keys.h"
#include "cuda/ops.h"
#include "cuda/sort.h"

namespace ssd::cuda {
namespace {

constexpr int kScanThreads = 128;
constexpr int kPriorsPerLane = 4;
constexpr int kTile = kPriorsPerLane * kWarp;
// More slices keep more warps busy, but each costs a key per box. The budget applies between the two limits.
constexpr int64_t kFewestSlices = 64, kMostSlices = 1024, kKeyBudget = 1 << 22;
// While the second launch runs, a prior's result is kHeld + box if that box has claimed it.
constexpr int64_t kHeld = int64_t{1} << 32;

template <class Real>
struct Matching {
  View priors;
  Real threshold, ignore_threshold;
  Force force;
  int prior_count, slice_size, slices;
  int64_t* out;
  Key<Real>* slice_bests;  // [boxes, slices] (IoU, prior), or 0 if the box overlaps none
  int* claims;             // [boxes] the prior that each claimed last, or -1
  Key<Real>* turns;        // [boxes, 2] (best IoU, box), and room to sort them, for "bipartite"
  int* best_boxes;         // [B, P], for "ties"

  SSD_DEVICE MeasuredBox<Real> prior(int index) const { return measure(load_four<Real>(priors, 0, index)); }
  SSD_DEVICE int slice_end(int slice) const { return lesser(prior_count, (slice + 1) * slice_size); }
  SSD_DEVICE Key<Real>* bests_of(const Truth& truth, int box) const {
    return slice_bests + (truth.ordinal + box) * slices;
  }
};

// kTile priors in a warp's registers, with the best box so far for each.
template <class Real>
struct Tile {
  int first;  // this lane's priors are first, first + 32...
  MeasuredBox<Real> priors[kPriorsPerLane];
  Real best_iou[kPriorsPerLane];
  int best_box[kPriorsPerLane];
  Box<Real> hull{INFINITY, INFINITY, -INFINITY, -INFINITY};

  SSD_DEVICE Tile(const Matching<Real>& job, int start) : first(start + lane_index()) {
#pragma unroll
    for (int k = 0; k < kPriorsPerLane; ++k) {
      const int index = first + k * kWarp;
      const Box<Real> prior = index < job.prior_count ? load_four<Real>(job.priors, 0, index) : Box<Real>{};
      priors[k] = measure(prior), best_iou[k] = is_usable(prior) ? 0 : -1, best_box[k] = -1;
      if (is_usable(prior)) hull = joined(hull, prior);
    }
    hull = warp_reduce(hull, [](const Box<Real>& a, const Box<Real>& b) { return joined(a, b); });
  }

  static SSD_DEVICE Box<Real> joined(const Box<Real>& a, const Box<Real>& b) {
    return {lesser(a.x1, b.x1), lesser(a.y1, b.y1), greater(a.x2, b.x2), greater(a.y2, b.y2)};
  }

  SSD_DEVICE bool touches(const Box<Real>& box) const {
    return box.x1 < hull.x2 && box.x2 > hull.x1 && box.y1 < hull.y2 && box.y2 > hull.y1;
  }

  // Shows a box to every prior. Returns the box's best among this lane's.
  SSD_DEVICE Key<Real> meet(const MeasuredBox<Real>& box, int index) {
    Real top = 0;
    int top_prior = 0;
#pragma unroll
    for (int k = 0; k < kPriorsPerLane; ++k) {
      if (intersection(box, priors[k]) > 0) {
        const Real overlap = iou(box, priors[k]);
        if (overlap > best_iou[k]) best_iou[k] = overlap, best_box[k] = index;
        if (overlap > top) top = overlap, top_prior = first + k * kWarp;
      }
    }
    return top > 0 ? make_key(top, top_prior) : 0;
  }

  // A usable prior that overlaps nothing has IoU 0 with every usable box, which a threshold of 0 accepts.
  SSD_DEVICE void write(const Matching<Real>& job, int64_t image, int first_usable_box) const {
#pragma unroll
    for (int k = 0; k < kPriorsPerLane; ++k) {
      if (first + k * kWarp >= job.prior_count) break;
      const int64_t row = image * job.prior_count + first + k * kWarp;
      const int box = greater(best_box[k], first_usable_box);
      const Real overlap = box < 0 ? -1 : best_iou[k];
      job.out[row] = overlap >= job.threshold ? box : overlap >= job.ignore_threshold ? kIgnored : kBackground;
      if (job.force == Force::ties) job.best_boxes[row] = box;
    }
  }
};

// A warp owns one slice of one image. Its lanes fetch 32 boxes at a time, and pass round those that touch the tile.
template <class Real>
__global__ void __launch_bounds__(kScanThreads)
    scan_slices(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images) {
  const int64_t warp = grid_thread_index() / kWarp;
  if (warp >= images.count * job.slices) return;
  const Truth truth = images[warp / job.slices];
  const int slice = warp % job.slices, slice_start = slice * job.slice_size;
  const bool forcing = job.force != Force::none;

  for (int start = slice_start; start < job.slice_end(slice); start += kTile) {
    Tile<Real> tile(job, start);
    int first_usable_box = -1;
    for (int first_box = 0; first_box < truth.count; first_box += kWarp) {
      const int own = first_box + lane_index();
      const Box<Real> box = own < truth.count ? truth.box<Real>(own) : Box<Real>{};
      const unsigned usable = ballot(is_usable(box));
      if (usable && first_usable_box < 0) first_usable_box = first_box + __ffs(usable) - 1;

      Key<Real> own_best = 0;
      for (unsigned near = usable & ballot(tile.touches(box)); near; near &= near - 1) {
        const int lane = __ffs(near) - 1;
        Key<Real> best = tile.meet(from_lane(measure(box), lane), first_box + lane);
        if (forcing && ballot(best != 0)) best = warp_reduce(best, Greatest{});
        if (lane == lane_index()) own_best = best;
      }
      if (forcing && own < truth.count) {
        Key<Real>& noted = job.bests_of(truth, own)[slice];
        if (start == slice_start || (own_best != 0 && own_best > noted)) noted = own_best;
      }
    }
    tile.write(job, truth.image, first_usable_box);
  }
}

// What one warp does for one box in the second launch.
template <class Real>
class Claimant {
 public:
  SSD_DEVICE Claimant(const Matching<Real>& job, const Truth& truth, int index)
      : job_(job),
        truth_(truth),
        index_(index),
        box_(measure(truth.box<Real>(index))),
        bests_(job.bests_of(truth, index)),
        out_(job.out + truth.image * job.prior_count) {}

  SSD_DEVICE Key<Real> best() const {
    Key<Real> top = 0;
    for (int slice = lane_index(); slice < job_.slices; slice += kWarp) top = greater(top, bests_[slice]);
    return warp_reduce(top, Greatest{});
  }

  SSD_DEVICE void promote_ties() const {
    const Key<Real> top = best();
    if (top == 0) return;
    const int* best_boxes = job_.best_boxes + truth_.image * job_.prior_count;
    for (int first = 0; first < job_.slices; first += kWarp) {
      const int own = first + lane_index();
      unsigned tied = ballot(own < job_.slices && bests_[own] >> kIndexBits == top >> kIndexBits);
      for (; tied; tied &= tied - 1) {
        for_each_overlap(first + __ffs(tied) - 1, [&](int prior, Real overlap) {
          if (overlap == value_of<Real>(top)) out_[prior] = best_boxes[prior];
        });
      }
    }
  }

  SSD_DEVICE void claim_best() const {
    const Key<Real> top = best();
    if (lane_index() != 0) return;
    claim() = top ? index_of(top) : -1;
    if (top) atomicMax(reinterpret_cast<long long*>(out_ + index_of(top)), static_cast<long long>(kHeld + index_));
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
    for (int index = slice * job_.slice_size + lane_index(); index < job_.slice_end(slice); index += kWarp) {
      const Real overlap = iou(box_, job_.prior(index));
      if (overlap > 0) visit(index, overlap);
    }
  }

  SSD_DEVICE bool beats(int64_t held, int prior, Real overlap) const {
    if (held < kHeld) return true;
    const int rival = held - kHeld;
    return make_key(overlap, index_) > make_key(iou(measure(truth_.box<Real>(rival)), job_.prior(prior)), rival);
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
  MeasuredBox<Real> box_;
  Key<Real>* bests_;
  int64_t* out_;
};

// Deferred acceptance: each box proposes, and so does any that it displaces. That ends in the greedy pairing in
// whatever order they go. Many boxes go best first, since alike ones would otherwise displace each other in long runs.
template <class Real>
SSD_DEVICE void pair_up(const Matching<Real>& job, const Truth& truth) {
  constexpr int kFewBoxes = 128;
  Key<Real>* turns = job.turns + 2 * truth.ordinal;
  if (truth.count > kFewBoxes) {
    for (int box = warp_index(); box < truth.count; box += warp_count()) {
      const Key<Real> top = Claimant<Real>(job, truth, box).best();
      if (lane_index() == 0) turns[box] = make_key<Real>(top ? value_of<Real>(top) : 0, box);
    }
    __syncthreads();
    turns = block_merge_sort(turns, turns + truth.count, truth.count);
  }
  block_append([&](auto next_turn) {
    for (int turn; (turn = from_lane<int>(lane_index() == 0 ? next_turn() : 0, 0)) < truth.count;) {
      for (int box = truth.count > kFewBoxes ? index_of(turns[turn]) : turn; box >= 0;) {
        box = Claimant<Real>(job, truth, box).propose();
      }
    }
  });
}

// A block owns an image, and a warp one box at a time.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1)
    force_matches(const __grid_constant__ Matching<Real> job, const __grid_constant__ ImageGroup images) {
  const Truth truth = images[blockIdx.x];
  if (job.force == Force::bipartite) {
    pair_up(job, truth);
  } else {
    for (int box = warp_index(); box < truth.count; box += warp_count()) {
      const Claimant<Real> claimant(job, truth, box);
      job.force == Force::ties ? claimant.promote_ties() : claimant.claim_best();
    }
    if (job.force == Force::ties) return;
    __syncthreads();
  }
  // Each box that still holds its prior leaves its plain index there.
  auto* out = reinterpret_cast<unsigned long long*>(job.out + truth.image * job.prior_count);
  for (int box = thread_index(); box < truth.count; box += thread_count()) {
    const int prior = job.claims[truth.ordinal + box];
    if (prior >= 0) atomicCAS(out + prior, kHeld + box, box);
  }
}

template <class Real>
void run(const MatchArgs& args, Context& context) {
  const int64_t images = args.out.size[1], priors = args.out.size[2];
  if (images == 0 || priors == 0) return;
  const int64_t boxes = args.force == Force::none ? 0 : args.targets.boxes.size[0] * args.targets.boxes.size[1];
  const int64_t most_slices = boxes ? std::clamp(kKeyBudget / boxes, kFewestSlices, kMostSlices) : priors;

  Matching<Real> job{args.priors, static_cast<Real>(args.threshold), static_cast<Real>(args.ignore_threshold),
                     args.force};
  job.prior_count = priors;
  job.slice_size = ceil_div(priors, most_slices * kTile) * kTile;
  job.slices = ceil_div(priors, job.slice_size);
  job.out = args.out.as<int64_t>();
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.slice_bests, boxes * job.slices);
    take(job.claims, boxes);
    take(job.turns, 2 * boxes);
    take(job.best_boxes, args.force == Force::ties ? images * priors : 0);
  });
  const int threads = doubled_to(lesser(priors, args.targets.boxes.size[1] * kWarp), kWarp, kWideBlock<Real>);
  for_each_group(args.targets, images, [&](const ImageGroup& group) {
    gpu.launch(scan_slices<Real>, ceil_div(group.count * job.slices * kWarp, kScanThreads), kScanThreads, job, group);
    if (boxes > 0) gpu.launch(force_matches<Real>, group.count, threads, job, group);
  });
}

}  // namespace

void match(const MatchArgs& args, Context& context) {
  (any_float64(args.priors, args.targets.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
