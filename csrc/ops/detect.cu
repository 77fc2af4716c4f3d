// detect and multiclass_nms in two launches. The first reads the scores once and notes a bound for each prior. In
// the second, a block takes its image's candidates best first, decodes only those, and stops at K detections. That
// equals NMS class by class, because a candidate's fate depends only on better ones. Where few candidates survive, a
// team of blocks starts again with a share of the classes each, and merges its lists.
#include "cuda/bands.h"
#include "cuda/ops.h"
#include "cuda/soft_suppression.h"
#include "cuda/suppression.h"
#include "cuda/teams.h"

namespace ssd::cuda {
namespace {

// Each pick of Soft-NMS is a step for the whole block, so that does better with fewer threads.
template <class Real, bool kSoft>
constexpr int kThreads = kSoft ? 256 : kWideBlock<Real>;

template <class Real>
struct Detection {
  DetectArgs args;
  Candidates<Real> candidates;
  Variances<Real> variances;
  Decay<Real> decay;
  Teams teams;
  Rows<Real> whole_rows, shared_rows;  // all classes, and one member's share
  int first_priors, first_room;        // of the first band
  int band_capacity;
  int* taken;  // [B, C]
  // One for each block:
  Key<Real>* bands;
  KeptList<Real> kept;
  BoxTable<Real> table;
  Pool<Real> pool;
};

template <class Real>
union Workspace {
  BandSpace<Real> band;
  Chunk<Real> chunk;
};

template <class Real, bool kSoft>
class ImageDetector {
 public:
  SSD_DEVICE ImageDetector(const Detection<Real>& job, Member member)
      : job_(job), all_(job.candidates), space_(shared<Workspace<Real>>()), member_(member) {}

  SSD_DEVICE void run() {
    const Teams& teams = job_.teams;
    bool is_alone = member_.rank == 0;
    int count;
    for (;; is_alone = false) {
      const bool has_helpers = is_alone && teams.size > 1;
      count = select(is_alone ? all_classes() : share_of_classes(), has_helpers);
      if (has_helpers) teams.announce(member_.image, count == kGaveUp ? Teams::called_in : Teams::dismissed);
      if (kSoft || count != kGaveUp) break;
    }
    if (!kSoft && !is_alone) {
      for (int row = count + thread_index(); row < job_.kept.capacity; row += thread_count()) kept().keys[row] = 0;
      if (!teams.finish(member_.image)) return;
      count = merge_lists();
    }
    write(count);
  }

 private:
  static constexpr int kGaveUp = -1;

  SSD_DEVICE int64_t slot() const { return int64_t{member_.image} * job_.teams.size + member_.rank; }
  SSD_DEVICE KeptList<Real> kept() const { return job_.kept.nth(slot()); }
  SSD_DEVICE Key<Real>* band_keys() const { return job_.bands + slot() * 2 * job_.band_capacity; }

  SSD_DEVICE Classes<Real> classes_from(int first, const Rows<Real>& rows) const {
    const int end = lesser(first + rows.columns, all_.columns()), top_k = job_.args.selection.top_k;
    return {first, end,        &rows, end - rows.columns, job_.taken + int64_t{member_.image} * all_.columns(),
            top_k, end - first};
  }
  SSD_DEVICE Classes<Real> all_classes() const { return classes_from(all_.first_class(), job_.whole_rows); }
  SSD_DEVICE Classes<Real> share_of_classes() const {
    return classes_from(all_.first_class() + member_.rank * job_.shared_rows.columns, job_.shared_rows);
  }

  SSD_DEVICE auto make_suppressor() const {
    if constexpr (kSoft) {
      return SoftSuppressor<Real>(kept(), job_.pool.nth(slot()), all_, job_.decay, job_.args.selection.class_agnostic);
    } else {
      return Suppressor<Real>(kept(), job_.table.nth(slot()), job_.decay.iou_threshold);
    }
  }

  // Fills this block's list, and gives its length.
  SSD_DEVICE int select(Classes<Real> classes, bool may_give_up) {
    for (int i = classes.first + thread_index(); i < classes.end; i += thread_count()) classes.taken[i] = 0;
    auto suppressor = make_suppressor();
    const int capacity = job_.kept.capacity, shares = classes.rows == &job_.whole_rows ? 1 : job_.teams.size;
    const auto is_unfinished = [&] { return suppressor.count() < capacity && classes.open > 0; };
    BandReader<Real> reader(all_, member_.image, band_keys(), job_.band_capacity, shares * job_.first_priors,
                            job_.first_room);
    for (int bands = 0; is_unfinished() && !reader.exhausted(); ++bands) {
      // A second band is worth trying if it is likely to be the last.
      if (may_give_up && bands >= (3 * suppressor.count() < capacity ? 1 : 2)) return kGaveUp;
      const Band<Real> band = reader.next(classes, space_.band);
      for (int first = 0; first < band.size && is_unfinished(); first += thread_count()) {
        const int size = lesser(thread_count(), band.size - first);
        suppressor.take(read_candidate(band.keys + first, size, classes), size, space_.chunk);
      }
    }
    suppressor.finish();
    return suppressor.count();
  }

  SSD_DEVICE Candidate<Real> read_candidate(const Key<Real>* keys, int size, Classes<Real>& classes) {
    Candidate<Real> candidate{};
    candidate.is_present = thread_index() < size;
    if (candidate.is_present) candidate.key = keys[thread_index()], candidate.box = final_box(candidate.key);
    const int column = all_.column_of(candidate.key);
    candidate.group = job_.args.selection.class_agnostic ? 0 : column;
    if (classes.top_k < all_.priors()) candidate.is_present = is_in_top_k(column, size, classes);
    return candidate;
  }

  // Counts the chunk's candidates towards their classes. Their order matters only in a class that overflows.
  SSD_DEVICE bool is_in_top_k(int column, int size, Classes<Real>& classes) {
    const bool is_present = thread_index() < size;
    const int turn = is_present ? atomicAdd(&classes.taken[column], 1) : -1;
    if (!__syncthreads_or(turn >= classes.top_k - 1)) return is_present;
    Chunk<Real>& chunk = space_.chunk;
    chunk.groups[thread_index()] = column;
    chunk.group_sieve.add(warp_index(), column);
    const unsigned present = ballot(is_present);
    if (lane_index() == 0) chunk.hopeful[warp_index()] = present;
    classes.open -= __syncthreads_count(turn == classes.top_k - 1);

    // The class's last few in the chunk are too many. A candidate is in if that many come after it.
    int excess = is_present ? classes.taken[column] - classes.top_k : 0;
    unsigned later = ~1u << lane_index();
    for (int word = warp_index(); excess > 0 && word * kWarp < size; ++word, later = kAllLanes) {
      unsigned alike = chunk.group_sieve.suspects(column, word) & chunk.hopeful[word] & later;
      excess -= __popc(alike);
      for (; all_.columns() > chunk.group_sieve.kExactGroups && alike; alike &= alike - 1) {
        excess += chunk.groups[word * kWarp + __ffs(alike) - 1] != column;
      }
    }
    __syncthreads();
    return is_present && excess <= 0;
  }

  SSD_DEVICE Box<Real> final_box(Key<Real> key) const {
    const DetectArgs& args = job_.args;
    const int image = member_.image, prior = all_.prior_of(key);
    const Box<Real> given = load_four<Real>(args.boxes, image, prior);
    if (args.activation == Activation::none) return given;
    const Box<Real> box =
        decode({given.x1, given.y1, given.x2, given.y2}, load_four<Real>(args.priors, image, prior), job_.variances);
    const Clipping& clipping = args.clipping;
    if (!clipping.enabled) return box;
    if (!clipping.sizes.data) return clip<Real>(box, clipping.height, clipping.width);
    // Sizes have no say in the type to compute in, so they may be wider than it.
    return clip<Real>(box, load<double>(clipping.sizes, 0, image, 0), load<double>(clipping.sizes, 0, image, 1));
  }

  // Replaces this block's list with the best of the whole team's, and gives its length.
  SSD_DEVICE int merge_lists() {
    const int capacity = job_.kept.capacity;
    const Key<Real>* lists = job_.kept.nth(slot() - member_.rank).keys;
    const auto for_each_key = [&](auto visit) {
      for (int i = thread_index(); i < job_.teams.size * capacity; i += thread_count()) visit(lists[i]);
    };
    const Key<Real> floor = block_cutoff<Real>(capacity, thread_count(), for_each_key, 1);
    Key<Real>* best = band_keys();
    const int size = block_append([&](auto next_slot) {
      for_each_key([&](Key<Real> key) {
        if (key >= floor) best[next_slot()] = key;
      });
    });
    const Key<Real> key = thread_index() < size ? best[thread_index()] : 0;
    const int row = block_rank(key, size, space_.band.sort);
    if (key && row < capacity) kept().set(row, key, final_box(key), 0);
    __syncthreads();
    return lesser(size, capacity);
  }

  SSD_DEVICE void write(int count) const {
    const Detections& out = job_.args.out;
    const KeptList<Real> list = kept();
    const int rows = out.boxes.size[1];
    for (int row = thread_index(); row < rows; row += thread_count()) {
      const int64_t place = int64_t{member_.image} * rows + row;
      const Key<Real> key = row < count ? list.keys[row] : 0;
      out.boxes.as<Quad<Real>>()[place] = key ? list.boxes[row] : Quad<Real>{};
      out.scores.as<Real>()[place] = key ? value_of<Real>(key) : 0;
      out.labels.as<int64_t>()[place] = key ? all_.column_of(key) : -1;
      out.indices.as<int64_t>()[place] = key ? all_.prior_of(key) : -1;
    }
    if (thread_index() == 0) out.counts.as<int64_t>()[member_.image] = count;
  }

  const Detection<Real>& job_;
  const Candidates<Real>& all_;
  Workspace<Real>& space_;
  const Member member_;
};

// A few lanes own a prior.
template <class Real, Activation kActivation>
__global__ void __launch_bounds__(RowScan<Real>::kMostThreads, kNarrowBlocks<Real>)
    summarise_priors(const __grid_constant__ Candidates<Real> candidates, const __grid_constant__ Teams teams) {
  if (blockIdx.x < teams.images && thread_index() == 0) teams.clear(blockIdx.x);
  candidates.template summarise<kActivation>();
}

// A team of blocks owns an image, and a thread one candidate at a time.
template <class Real, bool kSoft>
__global__ void __launch_bounds__(kThreads<Real, kSoft>, 1)
    select_detections(const __grid_constant__ Detection<Real> job) {
  const Member member = job.teams.join();
  if (member.rank >= 0) ImageDetector<Real, kSoft>(job, member).run();
}

// How many classes each member of a team takes. With all of them, an image has one block.
int64_t classes_per_member(const DetectArgs& args, int64_t classes, int64_t most_kept, int threads) {
  constexpr int64_t kLeastPairs = 16384, kLargestTeam = 32, kEnoughBlocks = 128;
  const Selection& selection = args.selection;
  const bool can_split = !selection.class_agnostic && selection.soft == Soft::none && most_kept > 0 &&
                         most_kept <= threads && args.scores.size[1] * classes >= kLeastPairs;
  return ceil_div(classes, can_split ? std::clamp<int64_t>(kEnoughBlocks / args.scores.size[0], 1, kLargestTeam) : 1);
}

template <class Real>
Rows<Real> narrowed_rows(View scores, int64_t columns) {
  constexpr int kPerLane = 8;
  scores.size[2] = columns;
  return Rows<Real>(scores, kPerLane);
}

template <class Real>
void run(const DetectArgs& args, Context& context) {
  const Selection& selection = args.selection;
  const int64_t images = args.scores.size[0], priors = args.scores.size[1];
  if (images == 0) return;
  Detection<Real> job{args, Candidates<Real>(args), rounded<Real>(args.variances)};
  job.decay = {selection.soft, static_cast<Real>(selection.sigma), static_cast<Real>(selection.iou_threshold)};
  const bool is_soft = selection.soft != Soft::none;
  const int64_t classes = greater(job.candidates.columns() - job.candidates.first_class(), 0);
  const int64_t most_candidates = lesser(selection.top_k * classes, priors * (selection.best_class_only ? 1 : classes));
  const int64_t most_kept = lesser(args.out.boxes.size[1], most_candidates);
  const int threads = doubled_to(priors * classes, kWarp, is_soft ? kThreads<Real, true> : kThreads<Real, false>);

  const int64_t share = classes_per_member(args, classes, most_kept, threads);
  job.teams = {static_cast<int>(images), static_cast<int>(share ? ceil_div(classes, share) : 1)};
  job.whole_rows = narrowed_rows<Real>(args.scores, classes), job.shared_rows = narrowed_rows<Real>(args.scores, share);

  // Most images reach K detections within 4 K candidates, and one chunk is much quicker than two.
  const int64_t wanted = greater(lesser<int64_t>(4 * most_kept + 64, greater(threads, 512) * 7 / 8), 2 * most_kept);
  job.first_priors = lesser<int64_t>(wanted, BandReader<Real>::kMostPriors);
  job.first_room = ceil_div(job.first_priors + job.first_priors / 8, threads) * threads;
  // A band costs a few passes over the scores at worst, so the largest must hold a fixed share of them.
  constexpr int64_t kLeastCapacity = 4096, kMostBands = 32;
  job.band_capacity = lesser(priors * classes, greater(kLeastCapacity, priors * share / kMostBands));

  const int64_t blocks = images * job.teams.size;
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    job.candidates.allocate(take);
    job.teams.allocate(take);
    take(job.taken, images * args.scores.size[2]);
    take(job.bands, blocks * 2 * job.band_capacity);
    job.kept.allocate(take, blocks, most_kept);
    job.table.allocate(take, blocks, !is_soft && most_kept > kMostSifted ? most_kept : 0);
    if (is_soft) job.pool.allocate(take, blocks, most_candidates, priors);
  });
  const RowScan<Real>& scan = job.candidates.scan;
  gpu.launch(args.activation == Activation::softmax   ? summarise_priors<Real, Activation::softmax>
             : args.activation == Activation::sigmoid ? summarise_priors<Real, Activation::sigmoid>
                                                      : summarise_priors<Real, Activation::none>,
             most_kept > 0 ? images * scan.blocks_per_image : 0, scan.threads, job.candidates, job.teams);
  gpu.launch(is_soft ? select_detections<Real, true> : select_detections<Real, false>, blocks, threads, job);
}

}  // namespace

void detect(const DetectArgs& args, Context& context) {
  (any_float64(args.out.boxes) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
