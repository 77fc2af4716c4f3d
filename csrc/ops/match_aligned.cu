// Four launches: outline the points, let each box pick, settle contests, and scale the quality. Only the candidates'
// scores and predicted boxes are ever read, and nothing is kept for a pair of a box and a point.
#include "cuda/images.h"
#include "cuda/ops.h"
#include "cuda/select.h"
#include "ops/match.h"

namespace ssd::cuda {
namespace {

constexpr int kPointThreads = 128, kPickThreads = 256;
constexpr int kCachedKeys = 2048;
// Each box that picks a point adds kPick + its index to the point's match, which starts at kBackground.
constexpr int64_t kPick = int64_t{1} << 32;

// As bits, which order values from 0 up as the values do, for atomicMax.
template <class Real>
struct Best {
  using Bits = std::conditional_t<sizeof(Real) == 4, unsigned, unsigned long long>;
  Bits metric, overlap;

  static SSD_DEVICE void raise(Bits& best, Real value) {
    Bits bits;
    memcpy(&bits, &value, sizeof bits);
    if (value > 0) atomicMax(&best, bits);
  }
  static SSD_DEVICE Real value(Bits bits) {
    Real value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
};

template <class Real>
struct Aligning {
  MatchAlignedArgs args;
  Alignment<Real> rules;
  int point_count, group_count;  // a group is 32 consecutive points
  Box<Real>* hulls;              // [groups]
  Best<Real>* bests;             // [boxes]
  int* has_bad_label;            // [B]

  // As a box without area.
  SSD_DEVICE Box<Real> point(int index) const {
    const Real x = load<Real>(args.points, 0, index, 0), y = load<Real>(args.points, 0, index, 1);
    return {x, y, x, y};
  }
  SSD_DEVICE int64_t label(const Truth& truth, int box) const {
    return args.labels.at<int64_t>(0, truth.image, truth.start + box);
  }
  SSD_DEVICE int column(const Truth& truth, int box) const {
    return greater<int64_t>(0, lesser(label(truth, box), args.scores.size[2] - 1));
  }
  SSD_DEVICE Real overlap(int64_t image, const Box<Real>& box, int index) const {
    return rules.overlap(box, load_four<Real>(args.predicted, image, index));
  }
  SSD_DEVICE int64_t& match(int64_t image, int index) const { return args.matches.at<int64_t>(0, image, index); }
  SSD_DEVICE Real& quality(int64_t image, int index) const { return args.quality.at<Real>(0, image, index); }
};

// Passes over NaN.
template <class Real>
SSD_DEVICE Box<Real> warp_hull(const Box<Real>& point) {
  return warp_reduce(point, [](const Box<Real>& a, const Box<Real>& b) {
    return Box<Real>{std::fmin(a.x1, b.x1), std::fmin(a.y1, b.y1), std::fmax(a.x2, b.x2), std::fmax(a.y2, b.y2)};
  });
}

// In three of the launches, a warp owns one group of one image's points.
struct OwnPoint {
  int64_t member;
  int index;

  SSD_DEVICE explicit OwnPoint(int group_count) {
    const unsigned per_image = (group_count * unsigned{kWarp} + kPointThreads - 1) / kPointThreads;
    member = blockIdx.x / per_image, index = blockIdx.x % per_image * kPointThreads + thread_index();
  }
};

template <class Real>
__global__ void __launch_bounds__(kPointThreads) outline_points(const __grid_constant__ Aligning<Real> job) {
  const auto [image, index] = OwnPoint(job.group_count);
  if (index < job.point_count) job.match(image, index) = kBackground;
  if (index == 0) job.has_bad_label[image] = false;
  if (image > 0 || index >= job.group_count * kWarp) return;
  const Box<Real> hull = warp_hull(job.point(lesser(index, job.point_count - 1)));
  if (lane_index() == 0) job.hulls[index / kWarp] = hull;
}

// Between them, the block's threads call visit(key) for each of the box's candidates with a metric above 0. The warps
// take the groups in turn, because those that a box reaches are neighbours.
template <class Real, class Visit>
SSD_DEVICE void for_each_candidate(const Aligning<Real>& job, int64_t image, const Box<Real>& box, int column,
                                   Visit visit) {
  constexpr int kWarps = kPickThreads / kWarp;
  const Box<Real> reach = job.rules.reach(box);
  for (int first = warp_index(); first < job.group_count; first += kPickThreads) {
    const int own = first + lane_index() * kWarps;
    for (unsigned near = ballot(own < job.group_count && reaches(reach, job.hulls[own])); near; near &= near - 1) {
      const int index = (first + (__ffs(near) - 1) * kWarps) * kWarp + lane_index();
      if (index >= job.point_count || !reaches(reach, job.point(index))) continue;
      const Real score = load<Real>(job.args.scores, image, index, column);
      const Real metric = job.rules.metric(score, job.overlap(image, box, index));
      if (metric > 0) visit(make_key(metric, index));
    }
  }
}

template <class Real>
struct CachedKeys {
  Key<Real> of[kCachedKeys];
};

// The image of a group's box, which is counted from the group's first.
SSD_DEVICE int member_holding(const ImageGroup& images, int box) {
  if (!images.ragged) return box / static_cast<int>(images.boxes.size[1]);
  int member = 0;
  for (int step = kRaggedGroup / 2; step > 0; step /= 2) {
    if (member + step < images.count && images.starts[member + step] - images.starts[0] <= box) member += step;
  }
  return member;
}

// A block owns a box. It selects among keys in shared memory. If there are too many, the threads' own bests give a
// floor that few reach; if even those are too many, each pass of the selection scores the candidates again.
template <class Real>
__global__ void __launch_bounds__(kPickThreads, kWideBlock<Real> / kPickThreads)
    pick_points(const __grid_constant__ Aligning<Real> job, const __grid_constant__ ImageGroup images) {
  const Truth truth = images[member_holding(images, blockIdx.x)];
  const int index = images[0].ordinal + blockIdx.x - truth.ordinal, column = job.column(truth, index);
  const Box<Real> box = truth.box<Real>(index);
  if (!is_usable(box)) return;
  if (thread_index() == 0) {
    job.bests[truth.ordinal + index] = {};
    if (column != job.label(truth, index)) atomicMax(&job.has_bad_label[truth.image], 1);
  }
  const unsigned top_k = job.args.options.top_k;
  if (top_k == 0) return;

  auto& cached = shared<CachedKeys<Real>>();
  Key<Real> floor = 0, own_best = 0;
  unsigned count;
#pragma unroll 1
  for (;;) {
    count = block_append([&](auto next_slot) {
      for_each_candidate(job, truth.image, box, column, [&](Key<Real> key) {
        own_best = greater(own_best, key);
        if (key < floor) return;
        if (const unsigned slot = next_slot(); slot < kCachedKeys) cached.of[slot] = key;
      });
    });
    if (count <= kCachedKeys || floor || 2 * top_k >= kPickThreads) break;
    floor = block_cutoff<Real>(top_k, 2 * top_k, [&](auto visit) {
      if (own_best) visit(own_best);
    });
  }

  const auto for_each_key = [&](auto visit) {
    if (count > kCachedKeys) return for_each_candidate(job, truth.image, box, column, visit);
    for (unsigned slot = thread_index(); slot < count; slot += kPickThreads) visit(cached.of[slot]);
  };
  const Key<Real> cutoff = count > top_k ? block_cutoff<Real>(top_k, top_k, for_each_key) : kNoCutoff;
  for_each_key([&](Key<Real> key) {
    auto* match = reinterpret_cast<unsigned long long*>(&job.match(truth.image, index_of(key)));
    if (key >= cutoff) atomicAdd(match, static_cast<unsigned long long>(kPick + index));
  });
}

// The box that holds this lane's point with the highest overlap. The lanes fetch 32 boxes at a time, and pass round
// those that may reach a contested point.
template <class Real>
SSD_DEVICE int best_holder(const Aligning<Real>& job, const Truth& truth, int index, bool is_contested) {
  const Box<Real> point = is_contested ? job.point(index) : Box<Real>{NAN, NAN, NAN, NAN}, hull = warp_hull(point);
  const Box<Real> predicted = is_contested ? load_four<Real>(job.args.predicted, truth.image, index) : Box<Real>{};
  Key<Real> best = 0;
  for (int first = 0; first < truth.count; first += kWarp) {
    const Box<Real> own = first + lane_index() < truth.count ? truth.box<Real>(first + lane_index()) : Box<Real>{};
    for (unsigned near = ballot(is_usable(own) && reaches(job.rules.reach(own), hull)); near; near &= near - 1) {
      const Box<Real> box = from_lane(own, __ffs(near) - 1);
      if (!reaches(job.rules.reach(box), point)) continue;
      best = greater(best, make_key(job.rules.overlap(box, predicted), first + __ffs(near) - 1));
    }
  }
  return index_of(best);
}

// Leaves each point's box, and its metric in place of its quality.
template <class Real>
__global__ void __launch_bounds__(kPointThreads, kNarrowBlocks<Real>)
    settle_points(const __grid_constant__ Aligning<Real> job, const __grid_constant__ ImageGroup images) {
  const auto [member, index] = OwnPoint(job.group_count);
  const Truth truth = images[member];
  const int64_t picks = index < job.point_count ? job.match(truth.image, index) - kBackground : 0;
  const bool is_contested = picks >= 2 * kPick;
  const int holder = ballot(is_contested) ? best_holder(job, truth, index, is_contested) : 0;
  const int box = is_contested ? holder : picks % kPick;
  if (picks == 0) return;
  const Real score = load<Real>(job.args.scores, truth.image, index, job.column(truth, box));
  const Real overlap = job.overlap(truth.image, truth.box<Real>(box), index), metric = job.rules.metric(score, overlap);
  job.match(truth.image, index) = box, job.quality(truth.image, index) = metric;
  Best<Real>& best = job.bests[truth.ordinal + box];
  Best<Real>::raise(best.metric, metric), Best<Real>::raise(best.overlap, overlap);
}

template <class Real>
__global__ void __launch_bounds__(kPointThreads)
    scale_quality(const __grid_constant__ Aligning<Real> job, const __grid_constant__ ImageGroup images) {
  const auto [member, index] = OwnPoint(job.group_count);
  if (index >= job.point_count) return;
  const Truth truth = images[member];
  Real quality = 0;
  if (const int64_t box = job.match(truth.image, index); box >= 0) {
    const Best<Real> best = job.bests[truth.ordinal + box];
    quality = job.rules.quality(job.quality(truth.image, index), best.value(best.metric), best.value(best.overlap));
  }
  job.quality(truth.image, index) = job.has_bad_label[truth.image] ? NAN : quality;
}

template <class Real>
void align(const MatchAlignedArgs& args, Context& context) {
  const int64_t images = args.scores.size[0], points = args.scores.size[1], per_image = ceil_div(points, kPointThreads);
  if (images == 0 || points == 0) return;
  const View& boxes = args.targets.boxes;
  Aligning<Real> job{args, Alignment<Real>(args.options), static_cast<int>(points)};
  job.group_count = ceil_div(points, kWarp);
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.hulls, job.group_count);
    take(job.bests, boxes.size[0] * boxes.size[1]);
    take(job.has_bad_label, images);
  });
  gpu.launch(outline_points<Real>, images * per_image, kPointThreads, job);
  for_each_group(args.targets, images, [&](const ImageGroup& group) {
    const int64_t count = group.ragged ? group.starts[group.count] - group.starts[0] : group.count * boxes.size[1];
    gpu.launch(pick_points<Real>, count, kPickThreads, job, group);
    gpu.launch(settle_points<Real>, group.count * per_image, kPointThreads, job, group);
    gpu.launch(scale_quality<Real>, group.count * per_image, kPointThreads, job, group);
  });
}

}  // namespace

void match_aligned(const MatchAlignedArgs& args, Context& context) {
  (any_float64(args.quality) ? align<double> : align<float>)(args, context);
}

}  // namespace ssd::cuda
