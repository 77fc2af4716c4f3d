// NMS in linear memory. The boxes are sorted, then taken in batches of two launches each. The first tests every box
// against those kept from earlier batches and lists its rivals in its own. The second decides the batch.
#include <utility>

#include "cuda/kept_boxes.h"
#include "cuda/keys.h"
#include "cuda/ops.h"
#include "cuda/sort.h"

namespace ssd::cuda {
namespace {

constexpr int kThreads = 256;

template <class Real>
struct Suppression {
  NmsArgs args;
  Real threshold;
  int count;
  int batch_size;  // a multiple of 32
  Key<Real>*keys, *spare_keys;
  BoxList<Real> sorted;
  RivalWords rivals;  // [batch_size, batch_size / 32]
  int* rival_lengths;
  KeptBoxes<Real> kept;
  int* kept_count;

  SSD_DEVICE RivalWords rivals_of(int i) const {
    const int start = i * (batch_size / kWarp);
    return {rivals.words + start, rivals.bits + start};
  }

  // The step of the sort that leaves a single run also gathers the boxes, and empties the list of kept ones.
  SSD_DEVICE void put(int place, Key<Real> key, bool last_step) const {
    keys[place] = key;
    if (!last_step) return;
    const int index = index_of(key);
    sorted.set(place, load_four<Real>(args.boxes, 0, index), sorted.groups ? args.groups.at<int64_t>(0, 0, index) : 0);
    kept.clear(place, count);
    if (place == 0) *kept_count = 0;
  }
};

// A block owns a run.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1) sort_runs(const __grid_constant__ Suppression<Real> job) {
  const int first = blockIdx.x * kRun<Key<Real>>;
  block_sort<Key<Real>>(
      lesser(kRun<Key<Real>>, job.count - first),
      [&](int i) { return make_key(load<Real>(job.args.scores, 0, 0, first + i), first + i); },
      [&](int i, Key<Real> key) { job.put(first + i, key, gridDim.x == 1); });
}

// A thread owns a key.
template <class Real>
__global__ void __launch_bounds__(kThreads) merge_runs(const __grid_constant__ Suppression<Real> job, const int run) {
  const int i = grid_thread_index();
  if (i >= job.count) return;
  job.put(merged_place(job.spare_keys, job.count, run, i), job.spare_keys[i], run * kWays >= job.count);
}

// A warp owns a box. The last have the most to look through, so they start first.
template <class Real>
__global__ void __launch_bounds__(kThreads)
    find_rivals(const __grid_constant__ Suppression<Real> job, const int first, const int size) {
  const int i = size - 1 - grid_thread_index() / kWarp;
  if (i < 0) return;
  const BoxList<Real> batch = job.sorted.from(first);
  const Candidate<Real> candidate(batch.box(i), batch.group(i), job.threshold);
  const Real score = value_of<Real>(job.keys[first + i]);
  const bool eliminated = score != score || job.kept.warp_suppresses(candidate, *job.kept_count);
  const int length = eliminated ? kEliminated : warp_list_rivals(candidate, batch, i, job.rivals_of(i));
  if (lane_index() == 0) job.rival_lengths[i] = length;
}

// One block goes through the batch in order, a thread to a box.
template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1)
    resolve_batch(const __grid_constant__ Suppression<Real> job, const int first, const int size) {
  int kept_count = *job.kept_count;
  for (int start = 0; start < size; start += thread_count()) {
    const int i = lesser(start + thread_index(), size - 1), index = index_of(job.keys[first + i]);
    const int length = start + thread_index() < size ? job.rival_lengths[i] : kEliminated;
    const bool kept = block_resolve(start, job.rivals_of(i), length);
    const Scan scan = block_scan(kept);
    if (kept) {
      const int place = kept_count + scan.before;
      job.args.out.template as<int64_t>()[place] = index;
      if (first + size < job.count) job.kept.add(place, job.sorted.box(first + i), job.sorted.group(first + i));
    }
    kept_count += scan.total;
  }
  if (thread_index() == 0) *job.kept_count = kept_count;
}

template <class Real>
int64_t run(const NmsArgs& args, Context& context) {
  const int count = args.scores.size[2];
  if (count == 0) return 0;
  const int batch_size = ceil_div(count, ceil_div(count, kMaxBatch) * kWarp) * kWarp;
  const bool grouped = args.groups.data != nullptr;
  Suppression<Real> job{args, static_cast<Real>(args.iou_threshold), count, batch_size};
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.keys, count);
    take(job.spare_keys, count);
    take(job.sorted.boxes, count);
    if (grouped) take(job.sorted.groups, count);
    take(job.rivals.words, batch_size * (batch_size / kWarp));
    take(job.rivals.bits, batch_size * (batch_size / kWarp));
    take(job.rival_lengths, batch_size);
    job.kept.allocate(take, 1, (count - 1) / batch_size * batch_size, grouped);  // the last batch adds none
    take(job.kept_count, 1);
  });

  const int threads = doubled_to(count, kWarp, kWideBlock<Real>);
  gpu.launch(sort_runs<Real>, ceil_div(count, kRun<Key<Real>>), threads, job);
  for (int run = kRun<Key<Real>>; run < count; run *= kWays) {
    std::swap(job.keys, job.spare_keys);
    gpu.launch(merge_runs<Real>, ceil_div(count, kThreads), kThreads, job, run);
  }
  for (int first = 0; first < count; first += batch_size) {
    const int size = lesser(batch_size, count - first);
    gpu.launch(find_rivals<Real>, ceil_div(size, kThreads / kWarp), kThreads, job, first, size);
    gpu.launch(resolve_batch<Real>, 1, threads, job, first, size);
  }
  return gpu.read(job.kept_count);
}

}  // namespace

int64_t nms(const NmsArgs& args, Context& context) {
  return (any_float64(args.boxes, args.scores) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
