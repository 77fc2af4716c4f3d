// The loss in two launches, and its gradient in one. A block owns a tile of scores. Its threads first take the tile's
// matches, and flag the special scores in shared memory. Then they read every logit once, sixteen bytes at a time.
#include "cuda/collectives.h"
#include "cuda/images.h"
#include "cuda/ops.h"
#include "ops/match.h"

namespace ssd::cuda {
namespace {

constexpr int kFocalThreads = 128;
constexpr int kPackBytes = 16, kPacksInFlight = 4, kPacksPerTurn = kPacksInFlight * kWarp;
// Scores per block: as many as leave enough blocks to fill a large GPU.
constexpr int kLeastScores = 2048, kMostScores = 16384, kEnoughBlocks = 2048;
// Shorter runs would leave most of a warp without a pack.
constexpr int kShortestPackedRun = 48;

// A tile is read as runs of evenly spaced logits: one for each of its lines, or one for all if they follow each other.
struct RunLayout {
  ScoreTiling tiling;
  bool is_one_run, is_packed;
  int64_t step;  // from a logit to the next of its run
  int slots;     // that a run takes among the tile's flags: whole packs, wherever in a pack it starts
  int turns;     // that a warp needs for a run's packs

  RunLayout(const View& logits, bool by_column) {
    const int inner = by_column ? 1 : 2, outer = 3 - inner, pack = kPackBytes / element_size(logits.dtype);
    const int64_t scores = logits.size[0] * logits.size[1] * logits.size[2];
    const int capacity = doubled_to(scores / kEnoughBlocks, kLeastScores, kMostScores) - pack;
    // Many short columns rather than a few long ones, so that there are few matches to read.
    const int longest = by_column ? greater<int>(kPacksPerTurn * pack, capacity / logits.size[2]) : capacity - pack;
    const auto slots_for = [&](int count) -> int { return ceil_div(count + pack - 1, pack) * pack; };
    step = logits.stride[logits.size[inner] == 1 ? outer : inner];
    is_one_run = logits.size[inner] <= longest && logits.stride[outer] == logits.size[inner] * step;
    tiling = {logits, by_column, capacity, longest};
    const int length = is_one_run ? tiling.rows * tiling.columns : by_column ? tiling.rows : tiling.columns;
    slots = slots_for(length), turns = ceil_div(length / pack, kPacksPerTurn);
    is_packed = step == 1 && length >= kShortestPackedRun;
    if (!is_one_run) tiling = {logits, by_column, capacity / slots * length, longest};
  }
};

template <class Real, bool kSlope>
struct Streaming {
  FocalTerms terms;
  RunLayout layout;
  Focal<Real, Real, kSlope> focal;
  View upstream, gradient;  // with kSlope
};

// A byte for each slot of a tile: 0 for background, or one of these.
constexpr uint8_t kSkipped = 1, kMatched = 2;
struct alignas(kPackBytes) SpecialFlags {
  uint8_t at[kMostScores];
};

template <class Stored>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(Stored);
  using Flags = std::conditional_t<kSize == 8, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint16_t>>;
  Stored of[kSize];
};

// What a block does with its tile: the loss or, with kSlope, its gradient. Each step gives this thread's share of the
// loss, or writes its share of the gradient.
template <class Real, bool kSlope, class Stored>
class TilePass {
 public:
  SSD_DEVICE TilePass(const Streaming<Real, kSlope>& job, const ScoreTile& tile)
      : job_(job), layout_(job.layout), tile_(tile), by_column_(job.layout.tiling.by_column) {
    const int lines = by_column_ ? tile.columns : tile.rows;
    runs_ = layout_.is_one_run ? 1 : lines, length_ = layout_.is_one_run ? lines * line_length() : line_length();
    logits_ = &job.terms.logits.template at<Stored>(tile.image, tile.first_row, tile.first_column);
    if (kSlope) gradient_ = &job.gradient.template at<Stored>(tile.image, tile.first_row, tile.first_column);
    scale_ = kSlope ? image_scale<Real>(job.terms, job.upstream, tile.image) : 1;
  }

  SSD_DEVICE Real specials(const Truth& labels) const {
    uint8_t* flags = shared<SpecialFlags>().at;
    for (int i = thread_index(); i * kPackBytes < runs_ * layout_.slots; i += kFocalThreads) {
      reinterpret_cast<Quad<unsigned>*>(flags)[i] = {};
    }
    __syncthreads();
    Real sum = 0;
    const int64_t* matches = &job_.terms.matches.template at<int64_t>(0, tile_.image, tile_.first_row);
    for (int first = warp_index() * kWarp; first < tile_.rows; first += kFocalThreads) {
      const int row = first + lane_index();
      const int64_t box = row < tile_.rows ? matches[row] : kBackground;
      for (unsigned ignored = ballot(box < kBackground); ignored; ignored &= ignored - 1) {
#pragma unroll 1
        for (int column = lane_index(); column < tile_.columns; column += kWarp) {
          flags[slot(first + __ffs(ignored) - 1, column)] = kSkipped;
        }
      }
      if (box < 0) continue;
      const int64_t label = box < labels.count ? labels.boxes.at<int64_t>(tile_.image, labels.start + box, 0) : -1;
      if (label < 0 || label >= layout_.tiling.classes) sum = NAN;
      if (label < tile_.first_column || label >= tile_.first_column + tile_.columns) continue;
      flags[slot(row, label - tile_.first_column)] = kMatched;
      sum += matched(tile_.first_row + row, label);
    }
    __syncthreads();
    return sum;
  }

  // The whole packs. A warp takes up to 128 of one run at a time.
  template <Gamma kGamma>
  SSD_DEVICE Real packs() const {
    Real sum = 0;
#pragma unroll 1
    for (unsigned turn = warp_index(); turn < runs_ * layout_.turns; turn += kFocalThreads / kWarp) {
      const int index = turn / layout_.turns, first = (turn % layout_.turns * kPacksPerTurn + lane_index()) * kPack;
      const Run run = this->run(index);
      const int start = run.head + first, left = length_ - start;
      Pack<Stored> logits[kPacksInFlight];
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k) {
        if (k * kStride + kPack <= left)
          logits[k] = *reinterpret_cast<const Pack<Stored>*>(run.logits + start + k * kStride);
      }
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k) {
        if (k * kStride + kPack <= left) sum += pack<kGamma>(logits[k], run, start + k * kStride);
      }
    }
    return sum;
  }

  // One by one: the scores before a run's first whole pack and after its last, or all of them if there are no packs.
  template <Gamma kGamma>
  SSD_DEVICE Real singles() const {
    const unsigned per_run = layout_.is_packed ? 2 * kPack : length_;
    Real sum = 0;
#pragma unroll 2
    for (unsigned i = thread_index(); i < runs_ * per_run; i += kFocalThreads) {
      const Run run = this->run(i / per_run);
      int at = i % per_run;
      if (layout_.is_packed && at >= run.head) at += (length_ - run.head) / kPack * kPack;
      if (at >= length_ || run.flags[at] == kMatched) continue;
      const Real result = job_.focal.template background<kGamma>(run.logits[at * layout_.step]) * !run.flags[at];
      if (kSlope) run.gradient[at] = Stored(result * weight());
      sum += result;
    }
    return sum;
  }

  SSD_DEVICE Real weight() const { return scale_ * job_.focal.negative_weight(); }

 private:
  static constexpr int kPack = Pack<Stored>::kSize, kStride = kWarp * kPack;

  struct Run {
    const Stored* logits;
    Stored* gradient;
    const uint8_t* flags;  // aligned as the logits are
    int head;              // the scores before the first multiple of sixteen bytes
  };

  SSD_DEVICE int line_length() const { return by_column_ ? tile_.rows : tile_.columns; }

  SSD_DEVICE Run run(int index) const {
    const View &source = job_.terms.logits, &target = job_.gradient;
    const Stored* logits = logits_ + index * (by_column_ ? source.stride[2] : source.stride[1]);
    const int lead = reinterpret_cast<uintptr_t>(logits) / sizeof(Stored) % kPack;
    return {logits, gradient_ + index * (by_column_ ? target.stride[2] : target.stride[1]),
            shared<SpecialFlags>().at + index * layout_.slots + lead, -lead & (kPack - 1)};
  }

  SSD_DEVICE int slot(int row, int column) const {
    const int line = by_column_ ? column : row, along = by_column_ ? row : column;
    const int run_start = run(layout_.is_one_run ? 0 : line).flags - shared<SpecialFlags>().at;
    return run_start + (layout_.is_one_run ? line * line_length() : 0) + along;
  }

  SSD_DEVICE Real matched(int prior, int column) const {
    const FocalTerms& terms = job_.terms;
    const Real target = terms.quality.data ? load<Real>(terms.quality, 0, tile_.image, prior) : 1;
    const Real result = job_.focal.matched(terms.logits.at<Stored>(tile_.image, prior, column), target);
    if (kSlope) job_.gradient.template at<Stored>(tile_.image, prior, column) = Stored(result * scale_);
    return result;
  }

  template <Gamma kGamma>
  SSD_DEVICE Real pack(const Pack<Stored>& logits, const Run& run, int at) const {
    const auto flags = *reinterpret_cast<const typename Pack<Stored>::Flags*>(run.flags + at);
    Real results[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) results[i] = job_.focal.template background<kGamma>(logits.of[i]);
    if (flags) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) results[i] *= !run.flags[at + i];  // NaN stays NaN
    }
    if constexpr (kSlope) {
      Pack<Stored> slopes;
#pragma unroll
      for (int i = 0; i < kPack; ++i) slopes.of[i] = Stored(results[i] * weight());
      if (!flags && reinterpret_cast<uintptr_t>(run.gradient + run.head) % kPackBytes == 0) {
        *reinterpret_cast<Pack<Stored>*>(run.gradient + at) = slopes;
      } else {
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          if (!(flags >> 8 * i & kMatched)) run.gradient[at + i] = slopes.of[i];
        }
      }
    }
#pragma unroll
    for (int i = 1; i < kPack; ++i) results[0] += results[i];
    return results[0];
  }

  const Streaming<Real, kSlope>& job_;
  const RunLayout& layout_;
  const ScoreTile tile_;
  const bool by_column_;
  int runs_, length_;
  const Stored* logits_;
  Stored* gradient_ = nullptr;
  Real scale_;
};

// Without kSlope, it leaves the tile's loss in `sums`.
template <class Real, bool kSlope>
__global__ void __launch_bounds__(kFocalThreads, kNarrowBlocks<Real>)
    stream_tiles(const __grid_constant__ Streaming<Real, kSlope> job, const __grid_constant__ ImageGroup images,
                 Real* sums) {
  const ScoreTiling& tiling = job.layout.tiling;
  const Truth labels = images[blockIdx.x / tiling.per_image];
  Real sum;
  with_elements<Real>(job.terms.logits, [&](auto* typed) {
    const TilePass<Real, kSlope, std::remove_pointer_t<decltype(typed)>> pass(
        job, tiling.tile(labels.image, blockIdx.x % tiling.per_image));
    sum = pass.specials(labels);
    job.focal.with_gamma([&](auto kind) {
      constexpr Gamma kGamma = decltype(kind)::value;
      sum += pass.weight() * pass.template singles<kGamma>();
      if (job.layout.is_packed) sum += pass.weight() * pass.template packs<kGamma>();
    });
  });
  if constexpr (!kSlope) {
    sum = block_sum(sum);
    if (thread_index() == 0) sums[images.first * tiling.per_image + blockIdx.x] = sum;
  }
}

// A block owns an image.
template <class Real>
__global__ void sum_images(const __grid_constant__ FocalLossArgs args, Real* sums, int per_image) {
  double sum = 0;
  for (int tile = thread_index(); tile < per_image; tile += thread_count()) {
    sum += sums[int64_t{blockIdx.x} * per_image + tile];
  }
  sum = block_sum(sum);
  if (thread_index() == 0) finish_image<Real>(args, blockIdx.x, sum);
}

template <class Real, bool kSlope>
void launch_tiles(Gpu& gpu, const Streaming<Real, kSlope>& job, Real* sums) {
  for_each_group(job.terms.labels, job.terms.logits.size[0], [&](const ImageGroup& group) {
    gpu.launch(stream_tiles<Real, kSlope>, group.count * job.layout.tiling.per_image, kFocalThreads, job, group, sums);
  });
}

template <class Real>
void focal_forward(const FocalLossArgs& args, Context& context) {
  const View& logits = args.terms.logits;
  Gpu gpu(context);
  Real* sums = nullptr;
  int per_image = 0;
  if (logits.size[0] * logits.size[1] > 0) {
    const RunLayout layout(logits, lies_by_column(logits));
    per_image = layout.tiling.per_image;
    gpu.allocate([&](auto take) { take(sums, logits.size[0] * per_image); });
    launch_tiles<Real, false>(gpu, {args.terms, layout, {args.terms.options}}, sums);
  }
  gpu.launch(sum_images<Real>, logits.size[0], doubled_to(per_image, kWarp, kMaxThreads), args, sums, per_image);
}

template <class Real>
void focal_backward(const FocalLossBackwardArgs& args, Context& context) {
  if (args.gradient.size[0] * args.gradient.size[1] == 0) return;
  const RunLayout layout(args.terms.logits, lies_by_column(args.gradient));
  Gpu gpu(context);
  launch_tiles<Real, true>(gpu, {args.terms, layout, {args.terms.options}, args.upstream, args.gradient}, nullptr);
}

}  // namespace

void focal_loss(const FocalLossArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_forward<double> : focal_forward<float>)(args, context);
}

void focal_loss_backward(const FocalLossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_backward<double> : focal_backward<float>)(args, context);
}

}  // namespace ssd::cuda
