// detect and multiclass_nms in two launches. The first reads the scores once and notes a bound for each prior. In
// the second, a block takes its image's candidates best first, decodes only those, and stops at K detections. That
// equals NMS class by class, because a candidate's fate depends only on better ones.
#include "cuda/candidates.h"
#include "cuda/kept_boxes.h"
#include "cuda/ops.h"

namespace ssd::cuda {
namespace {

constexpr int kRowThreads = 256;
// Candidates decided together. The work within a chunk grows with the square of this.
constexpr int kChunk = 256;
// The first band draws on this many priors, or on twice K if that is more.
constexpr int64_t kFirstPriors = 512;

template <class Real>
struct Detection {
  DetectArgs args;
  Variances<Real> variances;
  Real iou_threshold;
  int first_priors;
  Candidates<Real> candidates;
  KeptBoxes<Real> kept;
};

template <class Real>
struct Chunk {
  Quad<Real> boxes[kChunk];
  int64_t columns[kChunk];
  int room[kChunk];  // what was left of the class's top_k when the chunk began
  int rival_lengths[kChunk];
  uint8_t rival_words[kChunk][kChunk / kWarp];
  unsigned rival_bits[kChunk][kChunk / kWarp];

  SSD_DEVICE RivalWords rivals_of(int i) { return {rival_words[i], rival_bits[i]}; }

  // One warp asks whether candidate `i` is among its class's top_k.
  SSD_DEVICE bool warp_admits(int i) const {
    if (room[i] <= 0 || room[i] > i) return room[i] > 0;
    int ahead = 0;
    for (int other = lane_index(); other < i; other += kWarp) ahead += columns[other] == columns[i];
    return warp_reduce(ahead, Sum{}) < room[i];
  }
};

template <class Real>
SSD_DEVICE Box<Real> final_box(const Detection<Real>& job, int64_t image, int prior) {
  const DetectArgs& args = job.args;
  const Box<Real> given = load_four<Real>(args.boxes, image, prior);
  if (args.activation == Activation::none) return given;
  const Box<Real> box =
      decode({given.x1, given.y1, given.x2, given.y2}, load_four<Real>(args.priors, 0, prior), job.variances);
  const Clipping& clipping = args.clipping;
  if (!clipping.enabled) return box;
  if (!clipping.sizes.data) return clip<Real>(box, clipping.height, clipping.width);
  // Sizes have no say in the type to compute in, so they may be wider than it.
  return clip<Real>(box, load<double>(clipping.sizes, 0, image, 0), load<double>(clipping.sizes, 0, image, 1));
}

template <class Real>
SSD_DEVICE void write_row(const Detections& out, int64_t place, const Box<Real>& box, Real score, int label,
                          int prior) {
  const int64_t row = blockIdx.x * out.boxes.size[1] + place;
  out.boxes.as<Quad<Real>>()[row] = {box.x1, box.y1, box.x2, box.y2};
  out.scores.as<Real>()[row] = score;
  out.labels.as<int64_t>()[row] = label;
  out.indices.as<int64_t>()[row] = prior;
}

struct Progress {
  int detections;    // may pass K in the last chunk
  int open_classes;  // those that have not used up their top_k
};

// Decides `size` candidates. A thread owns one, except in the overlap tests, where a warp owns one at a time.
template <class Real>
SSD_DEVICE void decide_chunk(const Detection<Real>& job, const Key<Real>* keys, int size, Progress& progress) {
  auto& chunk = shared<Chunk<Real>>();
  const Candidates<Real>& candidates = job.candidates;
  const int64_t image = blockIdx.x;
  const KeptBoxes<Real> kept = job.kept.of_image(image);
  const BoxList<Real> list{chunk.boxes, job.args.selection.class_agnostic ? nullptr : chunk.columns};
  const bool present = thread_index() < size;
  const int own = lesser(thread_index(), size - 1);
  const Key<Real> key = keys[own];
  const int prior = index_of(key) / candidates.columns(), column = index_of(key) % candidates.columns();
  int* taken = candidates.taken + image * candidates.columns() + column;

  if (present) {
    BoxList<Real>{chunk.boxes, chunk.columns}.set(own, final_box(job, image, prior), column);
    chunk.room[own] = candidates.top_k - *taken;
  }
  __syncthreads();
  const bool closes_class = present && atomicAdd(taken, 1) == candidates.top_k - 1;
  for (int i = warp_index(); i < size; i += warp_count()) {
    const Candidate<Real> candidate(list, i, job.iou_threshold);
    const bool eliminated = !chunk.warp_admits(i) || kept.warp_suppresses(candidate, progress.detections);
    const int length = eliminated ? kEliminated : warp_list_rivals(candidate, list, i, chunk.rivals_of(i));
    if (lane_index() == 0) chunk.rival_lengths[i] = length;
  }
  progress.open_classes -= __syncthreads_count(closes_class);

  const bool survives = block_resolve(0, chunk.rivals_of(own), present ? chunk.rival_lengths[own] : kEliminated);
  const Scan scan = block_scan(survives);
  const int place = progress.detections + scan.before;
  if (survives && place < kept.capacity) {
    write_row(job.args.out, place, list.box(own), value_of<Real>(key), column, prior);
    kept.add(place, list.box(own), list.group(own));
  }
  progress.detections += scan.total;
  __syncthreads();
}

// A few lanes own a prior.
template <class Real>
__global__ void __launch_bounds__(kRowThreads) summarise_priors(const __grid_constant__ Candidates<Real> candidates) {
  candidates.summarise(grid_thread_index() >> candidates.row_shift);
}

// A block owns an image.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>) select_detections(const __grid_constant__ Detection<Real> job) {
  const Candidates<Real>& candidates = job.candidates;
  const int64_t image = blockIdx.x;
  const int columns = candidates.columns(), chunk_size = lesser(kChunk, thread_count());
  for (int i = thread_index(); i < columns; i += thread_count()) candidates.taken[image * columns + i] = 0;
  job.kept.of_image(image).clear(thread_index(), thread_count());
  __syncthreads();

  Progress progress{0, columns - candidates.first_class()};
  const auto unfinished = [&] { return progress.detections < job.kept.capacity && progress.open_classes > 0; };
  for (BandReader<Real> reader(candidates, job.first_priors); unfinished() && !reader.exhausted();) {
    const Band<Real> band = reader.next();
    for (int first = 0; first < band.size && unfinished(); first += chunk_size) {
      decide_chunk(job, band.keys + first, lesser(chunk_size, band.size - first), progress);
    }
  }

  const Detections& out = job.args.out;
  const int64_t count = lesser(progress.detections, job.kept.capacity);
  for (int64_t place = count + thread_index(); place < out.boxes.size[1]; place += thread_count()) {
    write_row<Real>(out, place, {}, 0, -1, -1);
  }
  if (thread_index() == 0) out.counts.as<int64_t>()[image] = count;
}

template <class Real>
void run(const DetectArgs& args, Context& context) {
  const Selection& selection = args.selection;
  const int64_t images = args.scores.size[0], priors = args.scores.size[1], columns = args.scores.size[2];
  const int64_t most_kept = lesser(args.out.boxes.size[1], selection.top_k * columns);
  Detection<Real> job{args, rounded<Real>(args.variances), static_cast<Real>(selection.iou_threshold)};
  job.first_priors = lesser<int64_t>(greater(kFirstPriors, 2 * most_kept), BandReader<Real>::kMostPriors);
  job.candidates = {args.scores,
                    args.activation,
                    static_cast<Real>(selection.score_threshold),
                    static_cast<int>(selection.top_k),
                    selection.best_class_only,
                    row_shift<Real>(columns)};
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    job.candidates.allocate(take);
    job.kept.allocate(take, images, most_kept, !selection.class_agnostic);
  });
  const int64_t rows = most_kept > 0 ? images * priors : 0;
  gpu.launch(summarise_priors<Real>, ceil_div(rows, kRowThreads >> job.candidates.row_shift), kRowThreads,
             job.candidates);
  gpu.launch(select_detections<Real>, images, doubled_to(priors * columns, kWarp, kWideBlock<Real>), job);
}

}  // namespace

void detect(const DetectArgs& args, Context& context) {
  (any_float64(args.out.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
