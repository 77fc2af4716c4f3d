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
struct alignas(16) Totals {
  Real classification, localization;
  unsigned positives;

  SSD_DEVICE Totals operator+(const Totals& other) const {
    return {classification + other.classification, localization + other.localization, positives + other.positives};
  }
};

template <class Real>
struct Forward {
  LossArgs args;
  Criterion<Real> criterion;
  RowScan<Real> scan;
  int warps_per_image;
  Rank<Real>* ranks;           // [B, P], 0 for all but background
  Real* weighted;              // [B, P] each background prior's loss if that is not the one it ranks by, else null
  Totals<Real>* warp_totals;   // [B, warps_per_image], of the positives
  Totals<Real>* image_totals;  // [B]
  unsigned* images_done;
};

template <class Real>
struct Backward {
  LossBackwardArgs args;
  Criterion<Real> criterion;
  Rows<Real> logits, gradient;
  bool by_column;        // the gradient is stored as [B, C, P]
  int tile_size, tiles;  // priors per block, and blocks per image
};

template <class Real>
SSD_DEVICE Offsets<Real> offset_error(const LossTerms& terms, const Criterion<Real>& criterion, int64_t image,
                                      int prior, const Box<Real>& box) {
  return criterion.error(load_four<Real, Offsets>(terms.offsets, image, prior), box,
                         load_four<Real>(terms.priors, image, prior));
}

template <class Real>
SSD_DEVICE Real class_weight(const LossTerms& terms, int column) {
  return terms.class_weights.data ? load<Real>(terms.class_weights, 0, 0, column) : 1;
}

// The sum of `term(logit)` over a row's columns, each times its class weight.
template <class Real, class Term>
SSD_DEVICE Real weighted_sum(const LossTerms& terms, const Row<Real>& logits, Term term) {
  Real sum = 0;
  logits.for_each([&](int column, Real logit) { sum += class_weight<Real>(terms, column) * term(logit); });
  return logits.reduce(sum, Sum{});
}

template <class Real>
struct RowSummary {
  Softmax<Real> softmax;
  Real background;    // the logit
  Real over_columns;  // the weighted sum of -log(probability), if labels are smoothed
};

// A few lanes read a prior's logits, and one of them scores it. A warp adds up its positives, and leaves a rank for
// each background prior.
template <class Real, bool kPlain>
__global__ void __launch_bounds__(RowScan<Real>::kMostThreads, kNarrowBlocks<Real>)
    score_priors(const __grid_constant__ Forward<Real> job, const __grid_constant__ ImageGroup images) {
  const LossTerms& terms = job.args.terms;
  const Criterion<Real>& criterion = job.criterion;
  const int prior = job.scan.own_prior(), member = job.scan.image_in_launch();
  const int64_t image = images.first + member, row = image * job.scan.priors + prior;
  const int64_t matched = prior >= 0 ? terms.matches.as<int64_t>()[row] : kIgnored;
  const auto own = job.scan.template own_summary<RowSummary<Real>>(image, [&](const Row<Real>& logits, int) {
    RowSummary<Real> found{};
    found.softmax = logits.softmax(nullptr, &found.background);
    if (!kPlain && criterion.spread > 0) {
      const Real log_sum = found.softmax.log_sum();
      found.over_columns =
          weighted_sum(terms, logits, [&](Real logit) { return log_sum - (logit - found.softmax.peak); });
    }
    return found;
  });

  const Real log_sum = own.softmax.log_sum();
  const auto entropy = [&](Real logit) { return log_sum - (logit - own.softmax.peak); };
  const auto weighted = [&](int column, Real plain) {
    return kPlain ? plain
                  : criterion.kept * class_weight<Real>(terms, column) * plain + criterion.spread * own.over_columns;
  };
  const Real as_background = entropy(own.background);
  Totals<Real> totals{};
  int column = kUnchosen;
  if (ballot(matched >= 0 || (prior >= 0 && as_background != as_background))) {
    if (matched >= 0) {
      const Truth truth = images[member];
      const Box<Real> box = matched < truth.count ? truth.box<Real>(matched) : Box<Real>{};
      const int64_t label = is_usable(box) ? job.args.labels.template at<int64_t>(0, image, truth.start + matched) : 0;
      totals = {NAN, NAN, 1};
      if (label >= 1 && label < terms.logits.size[2]) {
        column = label;
        totals.classification = weighted(column, entropy(load<Real>(terms.logits, image, prior, column)));
        totals.localization = criterion.smooth_l1(offset_error(terms, criterion, image, prior, box));
      }
    } else if (prior >= 0 && as_background != as_background) {
      totals.classification = NAN;
    }
    totals = {warp_reduce(totals.classification, Sum{}), warp_reduce(totals.localization, Sum{}),
              warp_reduce(totals.positives, Sum{})};
  }
  if (prior >= 0) {
    terms.columns.as<int>()[row] = column;
    job.ranks[row] = matched == kBackground ? rank_of(as_background) : 0;
    if (!kPlain) job.weighted[row] = weighted(0, as_background);
  }
  if (lane_index() == 0) {
    const int warp = job.scan.warp_in_image();
    job.warp_totals[image * job.warps_per_image + warp] = totals;
    if (image == 0 && warp == 0) *job.images_done = 0;
  }
}

template <int kThreads, class Real>
SSD_DEVICE Totals<Real> mine_and_sum(const Forward<Real>& job, int64_t image) {
  const int priors = job.scan.priors;
  const auto read = [ranks = job.ranks + image * priors](int prior) { return ranks[prior]; };
  const Miner<Real, kThreads, decltype(read)> miner(priors, read);
  Totals<Real> own{};
#pragma unroll 1
  for (int warp = thread_index(); warp < job.warps_per_image; warp += kThreads) {
    own = own + job.warp_totals[image * job.warps_per_image + warp];
  }
  const unsigned positives = block_sum(own.positives);

  int* columns = job.args.terms.columns.template as<int>() + image * priors;
  const Real* weighted = job.weighted ? job.weighted + image * priors : nullptr;
  miner.mine(job.args.quota.negatives(positives, priors), [&](int prior, Rank<Real> rank) {
    columns[prior] = 0;
    own.classification += weighted ? weighted[prior] : loss_of<Real>(rank);
  });
  return {block_sum(own.classification), block_sum(own.localization), positives};
}

// One warp publishes an image's totals. True in the warp that is last to do so, which can then read them all.
template <class Real>
SSD_DEVICE bool finishes_last(const Forward<Real>& job, const Totals<Real>& totals) {
  bool last = false;
  if (lane_index() == 0) {
    job.image_totals[blockIdx.x] = totals;
    __threadfence();
    last = atomicAdd(job.images_done, 1u) == gridDim.x - 1;
    __threadfence();
  }
  __syncwarp();
  return ballot(last);
}

// One warp turns all images' totals into the losses and the scales.
template <class Real>
SSD_DEVICE void reduce_images(const Forward<Real>& job) {
  const LossArgs& args = job.args;
  const int64_t images = args.terms.logits.size[0];
  const auto for_each_image = [&](auto visit) {
#pragma unroll 1
    for (int64_t image = lane_index(); image < images; image += kWarp) {
      const volatile Totals<Real>& found = job.image_totals[image];
      Totals<Real> part{};
      if (job.scan.priors > 0) part = {found.classification, found.localization, found.positives};
      visit(image, part, image_scale<Real>(args.reduction, part.positives));
    }
  };
  Real classification = 0, localization = 0, positives = 0;
  for_each_image([&](int64_t, const Totals<Real>& part, Real scale) {
    classification += scaled(part.classification, scale), localization += scaled(part.localization, scale);
    positives += part.positives;
  });
  const Real share = divisor<Real>(args.reduction, warp_reduce(positives, Sum{}), images);
  classification = warp_reduce(classification, Sum{}) / share, localization = warp_reduce(localization, Sum{}) / share;

  const auto write_losses = [&](int64_t place) {
    args.classification.as<Real>()[place] = classification, args.localization.as<Real>()[place] = localization;
  };
  if (args.reduction != Reduction::none && lane_index() == 0) write_losses(0);
  for_each_image([&](int64_t image, const Totals<Real>& part, Real scale) {
    if (args.reduction == Reduction::none) {
      classification = part.classification, localization = part.localization;
      write_losses(image);
    }
    Real* scales = args.terms.scales.as<Real>() + 2 * image;
    scales[0] = classification == classification ? scale / share : NAN;
    scales[1] = localization == localization ? scale / share : NAN;
  });
}

// A block owns an image. Whichever finishes last adds up the images, in an order that does not depend on which.
template <class Real, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) sum_losses(const __grid_constant__ Forward<Real> job) {
  if (job.scan.priors > 0 && job.args.terms.logits.size[0] > 0) {
    const Totals<Real> totals = mine_and_sum<kThreads>(job, blockIdx.x);
    if (warp_index() > 0 || !finishes_last(job, totals)) return;
  }
  if (warp_index() == 0) reduce_images(job);
}

// kThreads threads set some bytes to 0 or to NaN: all bits clear or all set, in every floating type.
template <int kThreads>
SSD_DEVICE void fill(char* start, unsigned bytes, unsigned bits, unsigned thread) {
  using Piece = Quad<unsigned>;
  if ((reinterpret_cast<uintptr_t>(start) | bytes) % sizeof(Piece)) {
    const unsigned head = lesser<unsigned>(bytes, -reinterpret_cast<uintptr_t>(start) % sizeof(Piece));
    const unsigned tail = (bytes - head) % sizeof(Piece);
    if (thread < head) start[thread] = bits;
    start += head, bytes -= head + tail;
    if (thread < tail) start[bytes + thread] = bits;
  }
  constexpr int kRun = 4;
  Piece* piece = reinterpret_cast<Piece*>(start) + thread;
  int left = bytes / sizeof(Piece) - thread;
#pragma unroll 1
  for (; left > (kRun - 1) * kThreads; left -= kRun * kThreads, piece += kRun * kThreads) {
#pragma unroll
    for (int k = 0; k < kRun; ++k) piece[k * kThreads] = {bits, bits, bits, bits};
  }
#pragma unroll
  for (int k = 0; k < kRun - 1 && left > k * kThreads; ++k) piece[k * kThreads] = {bits, bits, bits, bits};
}

template <class Real>
SSD_DEVICE void fill_priors(const Rows<Real>& gradient, bool by_column, int64_t image, int first, int count, bool nan) {
  char* start = const_cast<char*>(gradient.address(image, first));
  const unsigned bits = nan ? ~0u : 0, bytes = count * static_cast<unsigned>(gradient.prior_step);
  if (!by_column) return fill<kGradientThreads>(start, bytes, bits, thread_index());
#pragma unroll 1
  for (int column = warp_index(); column < gradient.columns; column += kGradientThreads / kWarp) {
    fill<kWarp>(start + column * gradient.column_step, bytes, bits, lane_index());
  }
}

template <class Real>
SSD_DEVICE Offsets<Real> offsets_gradient(const Backward<Real>& job, const Truth& truth, int prior, int64_t row,
                                          Real scale) {
  const LossTerms& terms = job.args.terms;
  const int64_t matched = terms.matches.as<int64_t>()[row];
  if (matched < 0 || matched >= truth.count) return {};
  const Real factor = scale * job.args.upstream_localization.template at<Real>(0, 0, truth.image);
  const Offsets<Real> error = offset_error(terms, job.criterion, truth.image, prior, truth.box<Real>(matched));
  const auto slope = [&](Real part) { return factor * job.criterion.smooth_l1_slope(part); };
  return {slope(error.x), slope(error.y), slope(error.w), slope(error.h)};
}

// Writes one chosen prior's row of the gradient, if `is_wanted`. Needs the whole warp.
template <class Real, bool kPlain>
SSD_DEVICE void write_row(const Backward<Real>& job, int64_t image, int prior, int target, Real factor,
                          bool is_wanted) {
  const LossTerms& terms = job.args.terms;
  const Row<Real> logits(job.logits, image, prior);
  const Softmax<Real> softmax = logits.softmax();
  const Real spread = kPlain ? 0 : job.criterion.spread;
  const Real own = kPlain ? 1 : job.criterion.kept * class_weight<Real>(terms, target);
  const Real total = spread > 0 ? own + weighted_sum(terms, logits, [&](Real) { return spread; }) : own;
  if (!is_wanted) return;
  const Real per_weight = total / softmax.sum;
  char* place = const_cast<char*>(job.gradient.address(image, prior));
  with_elements<Real>(job.gradient.view, [&](auto* typed) {
    using Stored = std::remove_pointer_t<decltype(typed)>;
    logits.for_each([&](int column, Real logit) {
      Real slope = softmax.weight(logit) * per_weight;
      if (spread > 0) slope -= spread * class_weight<Real>(terms, column);
      *reinterpret_cast<Stored*>(place + column * job.gradient.column_step) =
          Stored((column == target ? slope - own : slope) * factor);
    });
  });
}

struct ChosenPriors {
  int priors[kGradientThreads], columns[kGradientThreads];
};

// A block owns a tile of priors. It clears their gradients with wide stores, then overwrites the few chosen rows
// while those are still in the cache.
template <class Real, bool kPlain>
__global__ void __launch_bounds__(kGradientThreads, kNarrowBlocks<Real>)
    write_gradients(const __grid_constant__ Backward<Real> job, const __grid_constant__ ImageGroup images) {
  const LossTerms& terms = job.args.terms;
  const unsigned member = blockIdx.x / job.tiles;
  const int64_t image = images.first + member;
  const int priors = terms.logits.size[1], first = (blockIdx.x - member * job.tiles) * job.tile_size;
  const int count = lesser(job.tile_size, priors - first), prior = first + thread_index();
  const int64_t row = image * priors + prior;
  const int column = thread_index() < count ? terms.columns.as<int>()[row] : kUnchosen;
  const Real scale = terms.scales.as<Real>()[2 * image], box_scale = terms.scales.as<Real>()[2 * image + 1];

  fill_priors(job.gradient, job.by_column, image, first, count, scale != scale);
  if (thread_index() < count) {
    const Real blank = box_scale * 0;  // or NaN
    Offsets<Real> slopes{blank, blank, blank, blank};
    if (column > 0) slopes = offsets_gradient(job, images[member], prior, row, box_scale);
    store_four(job.args.offsets_gradient, row, slopes);
  }
  if (scale != scale) return;

  auto& chosen = shared<ChosenPriors>();
  const int chosen_count = block_append([&](auto next_slot) {
    if (column == kUnchosen) return;
    const int slot = next_slot();
    chosen.priors[slot] = prior, chosen.columns[slot] = column;
  });
  const int per_warp = job.logits.per_warp();
  for (int start = warp_index() * per_warp; start < chosen_count; start += warp_count() * per_warp) {
    const Real factor = scale * job.args.upstream_classification.template at<Real>(0, 0, image);
    const int wanted = start + job.logits.row_in_warp(), slot = lesser(wanted, chosen_count - 1);
    write_row<Real, kPlain>(job, image, chosen.priors[slot], chosen.columns[slot], factor, wanted == slot);
  }
}

template <class Real>
void forward(const LossArgs& args, Context& context) {
  const View& logits = args.terms.logits;
  const int64_t priors = logits.size[1], images = priors > 0 ? logits.size[0] : 0;
  const bool plain = is_plain(args.terms);
  Forward<Real> job{args, Criterion<Real>(args.terms), RowScan<Real>(logits)};
  job.warps_per_image = job.scan.blocks_per_image * (job.scan.threads / kWarp);
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.ranks, images * priors);
    if (!plain) take(job.weighted, images * priors);
    take(job.warp_totals, images * job.warps_per_image);
    take(job.image_totals, images);
    take(job.images_done, 1);
  });
  for_each_group(args.terms.targets, images, [&](const ImageGroup& group) {
    gpu.launch(plain ? score_priors<Real, true> : score_priors<Real, false>, group.count * job.scan.blocks_per_image,
               job.scan.threads, job, group);
  });
  const int threads = miners_for(priors);
  gpu.launch(threads == kFewMiners ? sum_losses<Real, kFewMiners> : sum_losses<Real, kManyMiners>,
             greater<int64_t>(images, 1), threads, job);
}

template <class Real>
void backward(const LossBackwardArgs& args, Context& context) {
  constexpr int kColumnsPerLane = 12;
  const View& logits = args.terms.logits;
  Backward<Real> job{args, Criterion<Real>(args.terms), Rows<Real>(logits, kColumnsPerLane),
                     Rows<Real>(args.logits_gradient, kColumnsPerLane)};
  job.by_column = args.logits_gradient.stride[1] != logits.size[2];
  // Chosen rows come in clusters, which a block works through in passes. So tiles are small while blocks are few.
  constexpr int64_t kEnoughBlocks = 2048;
  const int64_t per_block = job.by_column ? kGradientThreads : logits.size[0] * logits.size[1] / kEnoughBlocks;
  const int per_pass = kGradientThreads / kWarp * job.logits.per_warp();
  job.tile_size = doubled_to(lesser(per_block, kGradientTile / logits.size[2]), per_pass, kGradientThreads);
  job.tiles = ceil_div(logits.size[1], job.tile_size);
  const auto kernel = is_plain(args.terms) ? write_gradients<Real, true> : write_gradients<Real, false>;
  Gpu gpu(context);
  for_each_group(args.terms.targets, logits.size[0], [&](const ImageGroup& group) {
    gpu.launch(kernel, group.count * job.tiles, kGradientThreads, job, group);
  });
}

}  // namespace

void multibox_loss(const LossArgs& args, Context& context) {
  if (args.finds_matches) match(default_matching(args.terms), context);
  (any_float64(args.terms.scales) ? forward<double> : forward<float>)(args, context);
}

void multibox_loss_backward(const LossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.scales) ? backward<double> : backward<float>)(args, context);
}

}  // namespace ssd::cuda
