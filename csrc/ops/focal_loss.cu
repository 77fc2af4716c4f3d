// The loss in two launches, and its gradient in one. Each reads the logits once, sixteen bytes to an instruction
// wherever a line's scores are adjacent.
#include "cuda/collectives.h"
#include "cuda/images.h"
#include "cuda/ops.h"
#include "ops/match.h"

namespace ssd::cuda {
namespace {

constexpr int kFocalThreads = 128;
constexpr int kPackBytes = 16, kPacksInFlight = 4;
// Scores per block: as many as leave enough blocks to fill a large GPU.
constexpr int kLeastScores = 2048, kMostScores = 16384, kEnoughBlocks = 2048;
// Of a tile's columns, where those are its lines. Its rows' matches are then few beside its scores.
constexpr int kLongestColumn = 512;

struct Streaming {
  FocalTerms terms;
  ScoreTiling tiling;
  bool is_one_run;  // a tile's lines follow each other without a gap
  int64_t step;     // from a logit to the next of its run
  int slots;        // that a run's scores take among the tile's flags: whole packs, wherever the run starts in one
  View gradient;

  Streaming(const FocalTerms& terms, const View& order, const View& gradient) : terms(terms), gradient(gradient) {
    const View& logits = terms.logits;
    const bool by_column = lies_by_column(order);
    const int inner = by_column ? 1 : 2, outer = 3 - inner, pack = kPackBytes / element_size(logits.dtype);
    const int64_t scores = logits.size[0] * logits.size[1] * logits.size[2];
    const int capacity = doubled_to(scores / kEnoughBlocks, kLeastScores, kMostScores) - pack;
    const int longest = by_column ? greater<int>(kLongestColumn, capacity / logits.size[2]) : capacity - pack;
    step = logits.stride[logits.size[inner] == 1 ? outer : inner];
    is_one_run = logits.size[inner] <= longest && logits.stride[outer] == logits.size[inner] * step;
    tiling = {logits, by_column, capacity, longest};
    const int length = by_column ? tiling.rows : tiling.columns;
    const auto slots_for = [&](int count) { return ceil_div(count + pack - 1, pack) * pack; };
    if (!is_one_run) tiling = {logits, by_column, static_cast<int>(capacity / slots_for(length) * length), longest};
    slots = slots_for(is_one_run ? tiling.rows * tiling.columns : length);
  }
};

// A byte for each slot of a tile: 0 for background, or one of these. A slot that is not ours is empty or matched.
constexpr uint8_t kSkipped = 1, kNotOurs = 2;
struct alignas(kPackBytes) SpecialFlags {
  uint8_t at[kMostScores + kPackBytes];
};

template <class Stored>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(Stored);
  Stored of[kSize];
};

// A tile as runs of evenly spaced logits, each cut into packs at the multiples of sixteen bytes in memory.
template <class Stored>
class Runs {
 public:
  static constexpr int kPack = Pack<Stored>::kSize;
  int count, length;

  SSD_DEVICE Runs(const Streaming& job, const ScoreTile& tile)
      : job_(job),
        line_length_(job.tiling.by_column ? tile.rows : tile.columns),
        logits_(&job.terms.logits.at<Stored>(tile.image, tile.first_row, tile.first_column)),
        gradient_(&job.gradient.at<Stored>(tile.image, tile.first_row, tile.first_column)) {
    const int lines = job.tiling.by_column ? tile.columns : tile.rows;
    count = job.is_one_run ? 1 : lines, length = job.is_one_run ? lines * line_length_ : line_length_;
  }

  SSD_DEVICE const Stored* logits(int run) const { return logits_ + run * job_.terms.logits.stride[outer()]; }
  SSD_DEVICE Stored* gradient(int run) const { return gradient_ + run * job_.gradient.stride[outer()]; }
  // The empty slots before a run's first score.
  SSD_DEVICE int lead(int run) const { return reinterpret_cast<uintptr_t>(logits(run)) / sizeof(Stored) % kPack; }

  SSD_DEVICE int slot(int row, int column) const {
    const int line = job_.tiling.by_column ? column : row, along = job_.tiling.by_column ? row : column;
    return job_.is_one_run ? lead(0) + line * line_length_ + along : line * job_.slots + lead(line) + along;
  }

 private:
  SSD_DEVICE int outer() const { return job_.tiling.by_column ? 2 : 1; }

  const Streaming& job_;
  int line_length_;
  const Stored* logits_;
  Stored* gradient_;
};

// Flags the tile's special scores, and gives this thread's share of the matched ones' loss or writes their gradient.
template <class Real, bool kSlope, class Stored>
SSD_DEVICE Real take_specials(const Streaming& job, const Truth& labels, const ScoreTile& tile,
                              const Runs<Stored>& runs, Real scale) {
  const FocalTerms& terms = job.terms;
  auto& flags = shared<SpecialFlags>();
  for (int i = thread_index(); i * kPackBytes < runs.count * job.slots; i += kFocalThreads) {
    reinterpret_cast<Quad<unsigned>*>(flags.at)[i] = {};
  }
  __syncthreads();
  Real sum = 0;
  const int64_t* matches = &terms.matches.at<int64_t>(0, tile.image, tile.first_row);
  for (int first = warp_index() * kWarp; first < tile.rows; first += kFocalThreads) {
    const int row = first + lane_index(), prior = tile.first_row + row;
    const int64_t box = row < tile.rows ? matches[row] : kBackground;
    for (unsigned ignored = ballot(box < kBackground); ignored; ignored &= ignored - 1) {
      for (int column = lane_index(); column < tile.columns; column += kWarp) {
        flags.at[runs.slot(first + __ffs(ignored) - 1, column)] = kSkipped;
      }
    }
    if (box < 0) continue;
    const int64_t label = box < labels.count ? labels.boxes.at<int64_t>(tile.image, labels.start + box, 0) : -1;
    if (label < 0 || label >= job.tiling.classes) sum = NAN;
    if (label < tile.first_column || label >= tile.first_column + tile.columns) continue;
    flags.at[runs.slot(row, label - tile.first_column)] = kNotOurs;
    const Real target = terms.quality.data ? load<Real>(terms.quality, 0, tile.image, prior) : 1;
    const Real result =
        Focal<Real, Real, kSlope>(terms.options).matched(terms.logits.at<Stored>(tile.image, prior, label), target);
    if (kSlope) job.gradient.at<Stored>(tile.image, prior, label) = Stored(result * scale);
    sum += result;
  }
  __syncthreads();
  return sum;
}

// Gives this thread's share of the background's loss, without its weight, or writes the gradient with it.
template <class Real, bool kSlope, Gamma kGamma, class Stored>
SSD_DEVICE Real take_background(const Streaming& job, const Runs<Stored>& runs, Real weight) {
  constexpr int kPack = Pack<Stored>::kSize;
  using FlagWord = std::conditional_t<kPack == 8, uint64_t, std::conditional_t<kPack == 4, uint32_t, uint16_t>>;
  const auto* flag_words = reinterpret_cast<const FlagWord*>(shared<SpecialFlags>().at);
  const Focal<Real, Real, kSlope> focal(job.terms.options);
  const int per_run = job.slots / kPack, packs = runs.count * per_run;
  const float run_per_pack = 1.f / per_run;
  Real sum = 0;
#pragma unroll 1
  for (int start = thread_index(); start < packs; start += kPacksInFlight * kFocalThreads) {
    Pack<Stored> logits[kPacksInFlight];
    FlagWord flags[kPacksInFlight];
    int run[kPacksInFlight], first[kPacksInFlight];
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      const int pack = start + k * kFocalThreads;
      run[k] = (pack + 0.5f) * run_per_pack;  // exact for so few packs
      first[k] = pack < packs ? (pack - run[k] * per_run) * kPack - runs.lead(run[k]) : runs.length;
      if (first[k] >= runs.length) continue;
      flags[k] = flag_words[pack];
      const Stored* source = runs.logits(run[k]);
      if (job.step == 1 && first[k] >= 0 && first[k] + kPack <= runs.length) {
        logits[k] = *reinterpret_cast<const Pack<Stored>*>(source + first[k]);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const int at = greater(0, lesser(first[k] + i, runs.length - 1));
        logits[k].of[i] = source[at * job.step];
        if (at != first[k] + i) flags[k] |= FlagWord{kNotOurs} << 8 * i;
      }
    }
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      if (first[k] >= runs.length) continue;
      Real results[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) results[i] = focal.template background<kGamma>(logits[k].of[i]);
      if (flags[k]) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) results[i] *= flags[k] >> 8 * i & 0xff ? 0 : 1;  // NaN stays NaN
      }
      if constexpr (kSlope) {
        Pack<Stored> slopes;
#pragma unroll
        for (int i = 0; i < kPack; ++i) slopes.of[i] = Stored(results[i] * weight);
        Stored* target = runs.gradient(run[k]) + first[k];
        if (!flags[k] && reinterpret_cast<uintptr_t>(target) % kPackBytes == 0) {
          *reinterpret_cast<Pack<Stored>*>(target) = slopes;
          continue;
        }
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          if (!(flags[k] >> 8 * i & kNotOurs)) target[i] = slopes.of[i];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kPack; ++i) sum += results[i];
      }
    }
  }
  return sum;
}

// A block owns a tile. A thread takes a few of its rows' matches, and then every 128th pack of its scores.
template <class Real, bool kSlope>
SSD_DEVICE Real take_tile(const Streaming& job, const Truth& labels, Real scale) {
  const ScoreTile tile = job.tiling.tile(labels.image, blockIdx.x % job.tiling.per_image);
  const Real weight = scale * static_cast<Real>(job.terms.options.negative_weight);
  Real sum;
  with_elements<Real>(job.terms.logits, [&](auto* typed) {
    const Runs<std::remove_pointer_t<decltype(typed)>> runs(job, tile);
    sum = take_specials<Real, kSlope>(job, labels, tile, runs, scale);
    with_gamma(job.terms.options.gamma, [&](auto kind) {
      sum += weight * take_background<Real, kSlope, decltype(kind)::value>(job, runs, weight);
    });
  });
  return sum;
}

template <class Real>
__global__ void __launch_bounds__(kFocalThreads, kNarrowBlocks<Real>)
    sum_tiles(const __grid_constant__ Streaming job, const __grid_constant__ ImageGroup labels, Real* sums) {
  const Real sum = block_sum(take_tile<Real, false>(job, labels[blockIdx.x / job.tiling.per_image], Real{1}));
  if (thread_index() == 0) sums[labels.first * job.tiling.per_image + blockIdx.x] = sum;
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

template <class Real>
__global__ void __launch_bounds__(kFocalThreads, kNarrowBlocks<Real>)
    write_slopes(const __grid_constant__ Streaming job, const __grid_constant__ ImageGroup labels,
                 const __grid_constant__ View upstream) {
  const Truth truth = labels[blockIdx.x / job.tiling.per_image];
  take_tile<Real, true>(job, truth, image_scale<Real>(job.terms, upstream, truth.image));
}

template <class Real>
void focal_forward(const FocalLossArgs& args, Context& context) {
  const View& logits = args.terms.logits;
  Gpu gpu(context);
  Real* sums = nullptr;
  int per_image = 0;
  if (logits.size[0] * logits.size[1] > 0) {
    const Streaming job(args.terms, logits, View{});
    per_image = job.tiling.per_image;
    gpu.allocate([&](auto take) { take(sums, logits.size[0] * per_image); });
    for_each_group(args.terms.labels, logits.size[0], [&](const ImageGroup& group) {
      gpu.launch(sum_tiles<Real>, group.count * per_image, kFocalThreads, job, group, sums);
    });
  }
  gpu.launch(sum_images<Real>, logits.size[0], doubled_to(per_image, kWarp, kMaxThreads), args, sums, per_image);
}

template <class Real>
void focal_backward(const FocalLossBackwardArgs& args, Context& context) {
  const View& gradient = args.gradient;
  if (gradient.size[0] * gradient.size[1] == 0) return;
  const Streaming job(args.terms, gradient, gradient);
  Gpu gpu(context);
  for_each_group(args.terms.labels, gradient.size[0], [&](const ImageGroup& group) {
    gpu.launch(write_slopes<Real>, group.count * job.tiling.per_image, kFocalThreads, job, group, args.upstream);
  });
}

}  // namespace

void focal_loss(const FocalLossArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_forward<double> : focal_forward<float>)(args, context);
}

void focal_loss_backward(const FocalLossBackwardArgs& args, Context& context) {
  (any_float64(args.terms.soundness) ? focal_backward<double> : focal_backward<float>)(args, context);
}

}  // namespace ssd::cuda
