// The loss in two launches, and its gradient in one. The logits are read once and the gradient is written once; only
// the rows that count are read again.
#include "cuda/images.h"
#include "cuda/mining.h"
#include "cuda/ops.h"
#include "cuda/row.h"

namespace ssd::cuda {
namespace {

constexpr int kGradientThreads = 128;
// A block of the backward pass takes fewer priors when their gradients would exceed this many elements.
constexpr int kGradientTile = 16384;

template <class Real>
struct alignas(2 * sizeof(Real)) PriorLoss {
  Real classification, localization;
};

struct Totals {
  double classification, localization;
  int64_t positives;

  SSD_DEVICE Totals operator+(const Totals& other) const {
    return {classification + other.classification, localization + other.localization, positives + other.positives};
  }
};

template <class Real>
struct Forward {
  LossArgs args;
  Variances<Real> variances;
  RowScan<Real> scan;
  int64_t images;           // 0 if there are no priors
  PriorLoss<Real>* losses;  // [B, P]
  Totals* image_totals;     // [B]
  unsigned* images_done;
};

template <class Real>
struct Backward {
  LossBackwardArgs args;
  Variances<Real> variances;
  Rows<Real> logits;
  int tile_size, tiles;  // priors per block, and blocks per image
};

// How far a positive prior's offsets are from those that would give its box.
template <class Real>
SSD_DEVICE Offsets<Real> offset_error(const LossTerms& terms, const Variances<Real>& variances, int64_t image,
                                      int prior, const Box<Real>& box) {
  const Offsets<Real> given = load_four<Real, Offsets>(terms.offsets, image, prior);
  const Offsets<Real> wanted = encode(box, load_four<Real>(terms.priors, 0, prior), variances);
  return {given.x - wanted.x, given.y - wanted.y, given.w - wanted.w, given.h - wanted.h};
}

// A few lanes read a prior's logits. One writes its two losses, and its column as if every background prior were mined.
template <class Real>
__global__ void __launch_bounds__(RowScan<Real>::kMostThreads, kNarrowBlocks<Real>)
    score_priors(const __grid_constant__ Forward<Real> job, const __grid_constant__ ImageGroup images) {
  const LossTerms& terms = job.args.terms;
  if (grid_thread_index() == 0) *job.images_done = 0;
  const int prior = job.scan.own_prior(), member = job.scan.image_in_launch();
  const int64_t image = images.first + member, row = image * job.scan.priors + prior;
  const int64_t matched = prior >= 0 ? terms.matches.as<int64_t>()[row] : kIgnored;
  const auto softmax = job.scan.template own_summary<Softmax<Real>>(
      image, [](const Row<Real>& logits, int) { return logits.softmax(); });
  if (prior < 0) return;

  int column = 0;
  Real localization = 0;
  bool sound = true;
  if (matched >= 0) {
    const Truth truth = images[member];
    const Box<Real> box = matched < truth.count ? truth.box<Real>(matched) : Box<Real>{};
    const int64_t label = is_usable(box) ? job.args.labels.template at<int64_t>(0, image, truth.start + matched) : 0;
    sound = label >= 1 && label < terms.logits.size[2];
    column = sound ? label : 0;
    const Offsets<Real> error = offset_error(terms, job.variances, image, prior, box);
    localization = smooth_l1(error.x) + smooth_l1(error.y) + smooth_l1(error.w) + smooth_l1(error.h);
  }
  const Real entropy = Math<Real>::log(softmax.sum) - (load<Real>(terms.logits, image, prior, column) - softmax.peak);
  job.losses[row] = sound ? PriorLoss<Real>{entropy, localization} : PriorLoss<Real>{NAN, NAN};
  terms.columns.as<int>()[row] = matched >= kBackground ? column : kUnchosen;
}

template <class Real>
SSD_DEVICE Totals mine_and_sum(const Forward<Real>& job, int64_t image) {
  const int64_t priors = job.args.terms.logits.size[1];
  const PriorLoss<Real>* losses = job.losses + image * priors;
  int* columns = job.args.terms.columns.template as<int>() + image * priors;
  Totals totals{};
  block_mine<Real>(
      priors, job.args.quota,
      [&](int prior) {
        return MinedPrior<Real>{losses[prior].classification, columns[prior] > 0, columns[prior] == 0};
      },
      [&](int prior, MinedPrior<Real> found, bool mined) {
        if (found.positive || mined || found.loss != found.loss) {
          totals = totals + Totals{found.loss, losses[prior].localization, found.positive};
        } else {
          columns[prior] = kUnchosen;
        }
      });
  return block_sum(totals);
}

// Publishes an image's totals. True in the block that is last to do so, which can then read them all.
template <class Real>
SSD_DEVICE bool finishes_last(const Forward<Real>& job, const Totals& totals) {
  bool last = false;
  if (thread_index() == 0) {
    job.image_totals[blockIdx.x] = totals;
    __threadfence();
    last = atomicAdd(job.images_done, 1u) == gridDim.x - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// A block owns an image. Whichever finishes last adds up the images, in an order that does not depend on which.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1) sum_losses(const __grid_constant__ Forward<Real> job) {
  if (job.images > 0 && !finishes_last(job, mine_and_sum(job, blockIdx.x))) return;
  Totals totals{};
  for (int64_t image = thread_index(); image < job.images; image += thread_count()) {
    const volatile Totals& part = job.image_totals[image];
    totals = totals + Totals{part.classification, part.localization, part.positives};
  }
  totals = block_sum(totals);
  if (thread_index() >= 2) return;
  const bool first = thread_index() == 0;
  const double divisor = greater<int64_t>(totals.positives, 1);
  const Real loss = (first ? totals.classification : totals.localization) / divisor;
  *static_cast<Real*>(first ? job.args.classification.data : job.args.localization.data) = loss;
  job.args.terms.scales.template as<Real>()[thread_index()] = loss != loss ? loss : static_cast<Real>(1 / divisor);
}

// `threads` threads set `count` elements to 0 or to NaN: all bits clear or all set, in every floating type.
SSD_DEVICE void fill(const View& view, int64_t first, int count, bool nan, int thread, int threads) {
  constexpr int kPerQuad = sizeof(Quad<unsigned>) / sizeof(uint16_t);
  const unsigned bits = nan ? ~0u : 0;
  const int per_element = element_size(view.dtype) / sizeof(uint16_t), length = count * per_element;
  uint16_t* start = view.as<uint16_t>() + first * per_element;
  const int head = lesser<int>(length, -reinterpret_cast<uintptr_t>(start) / sizeof(uint16_t) % kPerQuad);
  const int quads = (length - head) / kPerQuad, tail = head + quads * kPerQuad;
  if (thread < head) start[thread] = bits;
  for (int i = thread; i < quads; i += threads) {
    reinterpret_cast<Quad<unsigned>*>(start + head)[i] = {bits, bits, bits, bits};
  }
  if (tail + thread < length) start[tail + thread] = bits;
}

SSD_DEVICE void fill_priors(const View& gradient, int64_t image, int first, int count, bool nan) {
  const int64_t priors = gradient.size[1], columns = gradient.size[2];
  if (gradient.stride[2] == 1 || columns == 1 || priors == 1) {
    fill(gradient, (image * priors + first) * columns, count * columns, nan, thread_index(), thread_count());
    return;
  }
  for (int column = warp_index(); column < columns; column += warp_count()) {
    fill(gradient, gradient.offset(image, first, column), count, nan, lane_index(), kWarp);
  }
}

template <class Real>
SSD_DEVICE Offsets<Real> offsets_gradient(const Backward<Real>& job, const Truth& truth, int prior, int64_t row,
                                          bool positive) {
  const LossTerms& terms = job.args.terms;
  const Real scale = terms.scales.as<Real>()[1];
  if (scale != scale) return {scale, scale, scale, scale};
  const int64_t matched = positive ? terms.matches.as<int64_t>()[row] : kBackground;
  if (matched < 0 || matched >= truth.count) return {};
  const Real factor = scale * *job.args.upstream_localization.template as<Real>();
  const Offsets<Real> error = offset_error(terms, job.variances, truth.image, prior, truth.box<Real>(matched));
  return {factor * smooth_l1_slope(error.x), factor * smooth_l1_slope(error.y), factor * smooth_l1_slope(error.w),
          factor * smooth_l1_slope(error.h)};
}

struct ChosenPriors {
  int priors[kGradientThreads], columns[kGradientThreads];
};

// A block owns a tile of priors. It clears their gradients with wide stores, then overwrites the few chosen rows
// while those are still in the cache.
template <class Real>
__global__ void __launch_bounds__(kGradientThreads, kNarrowBlocks<Real>)
    write_gradients(const __grid_constant__ Backward<Real> job, const __grid_constant__ ImageGroup images) {
  const LossTerms& terms = job.args.terms;
  const Truth truth = images[blockIdx.x / job.tiles];
  const int priors = terms.logits.size[1], first = blockIdx.x % job.tiles * job.tile_size;
  const int count = lesser(job.tile_size, priors - first), prior = first + thread_index();
  const int64_t row = truth.image * priors + prior;
  const int column = thread_index() < count ? terms.columns.as<int>()[row] : kUnchosen;
  const Real scale = terms.scales.as<Real>()[0];

  fill_priors(job.args.logits_gradient, truth.image, first, count, scale != scale);
  if (thread_index() < count) {
    store_four(job.args.offsets_gradient, row, offsets_gradient(job, truth, prior, row, column > 0));
  }
  if (scale != scale) return;

  auto& chosen = shared<ChosenPriors>();
  const int chosen_count = block_append([&](auto next_slot) {
    if (column == kUnchosen) return;
    const int slot = next_slot();
    chosen.priors[slot] = prior, chosen.columns[slot] = column;
  });
  const Real factor = scale * *job.args.upstream_classification.template as<Real>();
  const int per_warp = job.logits.per_warp();
  for (int start = warp_index() * per_warp; start < chosen_count; start += warp_count() * per_warp) {
    const int wanted = start + job.logits.row_in_warp(), slot = lesser(wanted, chosen_count - 1);
    const int own_prior = chosen.priors[slot], target = chosen.columns[slot];
    const Row<Real> logits(job.logits, truth.image, own_prior);
    const Softmax<Real> softmax = logits.softmax();
    if (wanted != slot) continue;
    const Real per_weight = 1 / softmax.sum;
    logits.for_each([&](int at, Real logit) {
      const Real slope = softmax.weight(logit) * per_weight - (at == target);
      store(job.args.logits_gradient, truth.image, own_prior, at, slope * factor);
    });
  }
}

template <class Real>
void forward(const LossArgs& args, Context& context) {
  const View& logits = args.terms.logits;
  const int64_t priors = logits.size[1], images = priors > 0 ? logits.size[0] : 0;
  Forward<Real> job{args, rounded<Real>(args.terms.variances), RowScan<Real>(logits), images};
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.losses, images * priors);
    take(job.image_totals, images);
    take(job.images_done, 1);
  });
  for_each_group(args.terms.targets, images, [&](const ImageGroup& group) {
    gpu.launch(score_priors<Real>, group.count * job.scan.blocks_per_image, job.scan.threads, job, group);
  });
  gpu.launch(sum_losses<Real>, greater<int64_t>(images, 1), doubled_to(priors, kWarp, kWideBlock<Real>), job);
}

template <class Real>
void backward(const LossBackwardArgs& args, Context& context) {
  const View& logits = args.terms.logits;
  Backward<Real> job{args, rounded<Real>(args.terms.variances), Rows<Real>(logits, 8)};
  job.tile_size = doubled_to(kGradientTile / logits.size[2], kGradientThreads / kWarp, kGradientThreads);
  job.tiles = ceil_div(logits.size[1], job.tile_size);
  Gpu gpu(context);
  for_each_group(args.terms.targets, logits.size[0], [&](const ImageGroup& group) {
    gpu.launch(write_gradients<Real>, group.count * job.tiles, kGradientThreads, job, group);
  });
}

}  // namespace

void multibox_loss(const LossArgs& args, Context& context) {
  (any_float64(args.terms.scales) ? forward<double> : forward<float>)(args, context);
}

void multibox_loss_backward(const LossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.scales) ? backward<double> : backward<float>)(args, context);
}

}  // namespace ssd::cuda
