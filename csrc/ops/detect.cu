// detect and multiclass_nms in two launches. The first reads the scores once and notes a bound for each prior. In
// the second, a block takes its image's candidates best first, decodes only those, and stops at K detections. That
// equals NMS class by class, because a candidate's fate depends only on better ones.
#include "cuda/candidates.h"
#include "cuda/kept_boxes.h"
#include "cuda/ops.h"

namespace ssd::cuda {
namespace {

// With twice the threads, registers would spill.
template <class Real>
constexpr int kThreads = kWideBlock<Real> / 2;
// Candidates compared with one another at a time, at a cost that grows with the square of this.
constexpr int kBatch = 128;
// The first band draws on this many priors, or on twice K if that is more.
constexpr int64_t kFirstPriors = 1024;

template <class Real>
struct Detection {
  DetectArgs args;
  Variances<Real> variances;
  Real iou_threshold;
  int first_priors;
  Candidates<Real> candidates;
  KeptBoxes<Real> kept;
};

// The candidates in hand, one for each thread, and the batch of them that is being decided.
template <class Real>
struct Chunk {
  int columns[kThreads<Real>];
  int rooms[kThreads<Real>];  // how many of the chunk's candidates of this class are within its top_k

  int members[kBatch];  // places in the chunk
  Quad<Real> boxes[kBatch];
  int64_t groups[kBatch];
  int rival_lengths[kBatch];
  uint8_t rival_words[kBatch][kBatch / kWarp];
  unsigned rival_bits[kBatch][kBatch / kWarp];

  SSD_DEVICE BoxList<Real> batch() { return {boxes, groups}; }
  SSD_DEVICE RivalWords rivals_of(int i) { return {rival_words[i], rival_bits[i]}; }

  // One warp asks whether a candidate is among its class's top_k.
  SSD_DEVICE bool warp_admits(int member) const {
    if (rooms[member] > member) return true;
    int ahead = 0;
    for (int other = lane_index(); other < member; other += kWarp) ahead += columns[other] == columns[member];
    return warp_reduce(ahead, Sum{}) < rooms[member];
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
  int detections;    // may pass K in the last batch
  int open_classes;  // those that have not used up their top_k
};

// Decides the chunk's batch and writes its survivors. A warp owns one candidate at a time, then a thread owns one.
template <class Real>
SSD_DEVICE void decide_batch(const Detection<Real>& job, const Key<Real>* keys, int size, Progress& progress) {
  auto& chunk = shared<Chunk<Real>>();
  const KeptBoxes<Real> kept = job.kept.of_image(blockIdx.x);
  const BoxList<Real> batch = chunk.batch();
  for (int i = warp_index(); i < size; i += warp_count()) {
    const Candidate<Real> candidate(batch.box(i), batch.group(i), job.iou_threshold);
    const bool eliminated = !chunk.warp_admits(chunk.members[i]) ||
                            (progress.detections > kFewKept && kept.warp_suppresses(candidate, progress.detections));
    const int length = eliminated ? kEliminated : warp_list_rivals(candidate, batch, i, chunk.rivals_of(i));
    if (lane_index() == 0) chunk.rival_lengths[i] = length;
  }
  __syncthreads();

  const int own = lesser(thread_index(), size - 1);
  const bool survives =
      block_resolve(0, chunk.rivals_of(own), thread_index() < size ? chunk.rival_lengths[own] : kEliminated);
  const Scan scan = block_scan(survives);
  const int place = progress.detections + scan.before;
  if (survives && place < kept.capacity) {
    const int member = chunk.members[own], prior = index_of(keys[member]) / job.candidates.columns();
    write_row(job.args.out, place, batch.box(own), value_of<Real>(keys[member]), chunk.columns[member], prior);
    kept.add(place, batch.box(own), batch.group(own));
  }
  progress.detections += scan.total;
  __syncthreads();
}

// A thread owns one of `size` candidates, and tests it against each box that is kept, which disposes of most. The
// best of the rest form the next batch. Once many boxes are kept, that test is left to the batch and its table.
template <class Real>
SSD_DEVICE void decide_chunk(const Detection<Real>& job, const Key<Real>* keys, int size, Progress& progress) {
  auto& chunk = shared<Chunk<Real>>();
  const Candidates<Real>& candidates = job.candidates;
  const int64_t image = blockIdx.x;
  const bool present = thread_index() < size;
  const int pair = index_of(keys[present ? thread_index() : 0]), column = pair % candidates.columns();
  const Box<Real> box = final_box(job, image, pair / candidates.columns());

  int* taken = candidates.taken + image * candidates.columns() + column;
  const int room = candidates.top_k - *taken;
  __syncthreads();
  progress.open_classes -= __syncthreads_count(present && atomicAdd(taken, 1) == candidates.top_k - 1);
  chunk.columns[thread_index()] = column;
  chunk.rooms[thread_index()] = *taken > candidates.top_k ? room : kThreads<Real>;

  const Candidate<Real> candidate(box, job.args.selection.class_agnostic ? 0 : column, job.iou_threshold);
  bool waiting = present && room > 0;
  for (int tested = 0; progress.detections < job.kept.capacity;) {
    if (progress.detections <= kFewKept) {
      waiting = waiting && !job.kept.of_image(image).suppresses(candidate, tested, progress.detections);
      tested = progress.detections;
    }
    const Scan scan = block_scan(waiting);
    if (waiting && scan.before < kBatch) {
      chunk.members[scan.before] = thread_index();
      chunk.batch().set(scan.before, box, candidate.group);
      waiting = false;
    }
    __syncthreads();
    if (scan.total > 0) decide_batch(job, keys, lesser<int>(scan.total, kBatch), progress);
    if (scan.total <= kBatch) return;
  }
}

// A few lanes own a prior.
template <class Real, bool kBestClassOnly>
__global__ void __launch_bounds__(RowScan<Real>::kMostThreads, kNarrowBlocks<Real>)
    summarise_priors(const __grid_constant__ Candidates<Real> candidates) {
  candidates.template summarise<kBestClassOnly>();
}

// A block owns an image.
template <class Real>
__global__ void __launch_bounds__(kThreads<Real>, 1) select_detections(const __grid_constant__ Detection<Real> job) {
  const Candidates<Real>& candidates = job.candidates;
  const int64_t image = blockIdx.x;
  const int columns = candidates.columns();
  for (int i = thread_index(); i < columns; i += thread_count()) candidates.taken[image * columns + i] = 0;
  job.kept.of_image(image).clear(thread_index(), thread_count());
  __syncthreads();

  Progress progress{0, columns - candidates.first_class()};
  const auto unfinished = [&] { return progress.detections < job.kept.capacity && progress.open_classes > 0; };
  for (BandReader<Real> reader(candidates, job.first_priors); unfinished() && !reader.exhausted();) {
    const Band<Real> band = reader.next();
    for (int first = 0; first < band.size && unfinished(); first += thread_count()) {
      decide_chunk(job, band.keys + first, lesser(thread_count(), band.size - first), progress);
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
  const RowScan<Real> scan(args.scores);
  job.candidates = {scan, args.activation, static_cast<Real>(selection.score_threshold),
                    static_cast<int>(selection.top_k), selection.best_class_only};
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    job.candidates.allocate(take);
    job.kept.allocate(take, images, most_kept, !selection.class_agnostic);
  });
  gpu.launch(selection.best_class_only ? summarise_priors<Real, true> : summarise_priors<Real, false>,
             most_kept > 0 ? images * scan.blocks_per_image : 0, scan.threads, job.candidates);
  gpu.launch(select_detections<Real>, images, doubled_to(priors * columns, kWarp, kThreads<Real>), job);
}

}  // namespace

void detect(const DetectArgs& args, Context& context) {
  (any_float64(args.out.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
