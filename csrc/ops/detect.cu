// detect and multiclass_nms in two launches. The first reads the scores once and notes a bound for each prior. In
// the second, a block takes its image's candidates best first, decodes only those, and stops at K detections. That
// equals NMS class by class, because a candidate's fate depends only on better ones. Where few candidates survive, a
// team of blocks starts again with a share of the classes each, and merges its lists.
#define SSD_LONG_KERNELS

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
  int first_depth, first_room;         // of the first band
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

// What a block works on, and with. It is in shared memory, since it would take half of each thread's registers.
template <class Real>
struct Assignment {
  Territory<Real> territory;
  KeptList<Real> kept;
  BoxTable<Real> table;
  Pool<Real> pool;
};

template <class Real, bool kSoft>
class ImageDetector {
 public:
  SSD_DEVICE explicit ImageDetector(const Detection<Real>& job)
      : job_(job),
        all_(job.candidates),
        space_(shared<Workspace<Real>>()),
        own_(shared<Assignment<Real>>().territory),
        kept_(shared<Assignment<Real>>().kept) {}

  SSD_DEVICE void run(const Member& member) {
    const Teams& teams = job_.teams;
    if (thread_index() == 0) assign(member, member.rank == 0);
    int count;
    for (;;) {
      __syncthreads();
      count = select();
      if (has_helpers()) teams.announce(own_.image, count == kGaveUp ? Teams::called_in : Teams::dismissed);
      if (kSoft || count != kGaveUp) break;
      __syncthreads();
      if (thread_index() == 0) assign(member, false);
    }
    if (!kSoft && !is_alone()) {
      if (count <= thread_index() && thread_index() < kept_.capacity) kept_.keys[thread_index()] = 0;
      if (!teams.finish(own_.image)) return;
      count = merge_lists();
    }
    write(count);
  }

 private:
  static constexpr int kGaveUp = -1;

  SSD_DEVICE bool is_alone() const { return own_.rows.columns == job_.whole_rows.columns; }
  SSD_DEVICE bool has_helpers() const { return job_.teams.size > 1 && is_alone(); }

  SSD_DEVICE void assign(const Member& member, bool alone) const {
    auto& assignment = shared<Assignment<Real>>();
    const int64_t block = int64_t{member.image} * job_.teams.size + member.rank;
    Territory<Real>& own = assignment.territory;
    own.image = member.image;
    own.rows = alone ? job_.whole_rows : job_.shared_rows;
    own.first = all_.first_class() + member.rank * own.rows.columns;
    own.end = lesser(own.first + own.rows.columns, all_.columns());
    own.first_read = own.end - own.rows.columns;
    own.taken = job_.taken + int64_t{member.image} * all_.columns();
    own.top_k = job_.args.selection.top_k;
    own.keys = job_.bands + block * 2 * job_.band_capacity;
    own.capacity = job_.band_capacity;
    assignment.kept = job_.kept.nth(block);
    if (kSoft) {
      assignment.pool = job_.pool.nth(block);
    } else {
      assignment.table = job_.table.nth(block);
    }
  }

  SSD_DEVICE auto make_suppressor() const {
    const auto& assignment = shared<Assignment<Real>>();
    if constexpr (kSoft) {
      return SoftSuppressor<Real>(kept_, assignment.pool, all_, job_.decay, job_.args.selection.class_agnostic);
    } else {
      return Suppressor<Real>(kept_, assignment.table, job_.decay.iou_threshold);
    }
  }

  // Fills this block's list, and gives its length.
  SSD_DEVICE int select() {
#pragma unroll 1
    for (int i = own_.first + thread_index(); i < own_.end; i += thread_count()) own_.taken[i] = 0;
    open_classes_ = own_.end - own_.first;
    auto suppressor = make_suppressor();
    const int wanted = job_.kept.capacity;
    const auto is_unfinished = [&] { return suppressor.count() < wanted && open_classes_ > 0; };
    BandReader<Real> reader(all_, own_, (is_alone() ? 1 : 2 * job_.teams.size) * job_.first_depth, job_.first_room);
    while (is_unfinished()) {
      Band<Real> band = reader.next(open_classes_ == own_.end - own_.first, space_.band);
      for (; band.size > 0 && is_unfinished(); band.keys += thread_count(), band.size -= thread_count()) {
        offer_chunk(band.keys, lesser(thread_count(), band.size), suppressor);
      }
      if (!is_unfinished() || reader.exhausted()) break;
      // A leader tries a second band alone if that is likely to be the last.
      const bool needs_few = reader.depth() == job_.first_depth && 2 * suppressor.count() >= wanted;
      if (has_helpers() && !needs_few) return kGaveUp;
      reader.widen(needs_few);
    }
    suppressor.finish();
    return suppressor.count();
  }

  template <class AnySuppressor>
  SSD_DEVICE void offer_chunk(const Key<Real>* keys, int size, AnySuppressor& suppressor) {
    const bool is_present = thread_index() < size;
    const Key<Real> key = is_present ? keys[thread_index()] : 0;
    const int column = all_.column_of(key);
    Candidate<Real> candidate{{}, job_.args.selection.class_agnostic ? 0 : column};
    if (is_present) candidate.corners = corners_of(measure(final_box(key)));
    const bool is_hopeful = own_.top_k < all_.priors() ? is_in_top_k(column, size) : is_present;
    suppressor.take(keys, size, candidate, is_hopeful, space_.chunk);
  }

  // Counts the chunk's candidates towards their classes. Their order matters only in a class that overflows.
  SSD_DEVICE bool is_in_top_k(int column, int size) {
    const bool is_present = thread_index() < size;
    const int turn = is_present ? atomicAdd(&own_.taken[column], 1) : -1;
    if (!__syncthreads_or(turn >= own_.top_k - 1)) return is_present;
    Chunk<Real>& chunk = space_.chunk;
    chunk.groups[thread_index()] = column;
    chunk.group_sieve.add(warp_index(), column);
    const unsigned present = ballot(is_present);
    if (lane_index() == 0) chunk.hopeful[warp_index()] = present;
    open_classes_ -= __syncthreads_count(turn == own_.top_k - 1);

    // The class's last few in the chunk are too many. A candidate is in if that many come after it.
    int excess = is_present ? own_.taken[column] - own_.top_k : 0;
    unsigned later = ~1u << lane_index();
#pragma unroll 1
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
    const int image = own_.image, prior = all_.prior_of(key);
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
    const Key<Real>* lists = job_.kept.nth(int64_t{own_.image} * job_.teams.size).keys;
    const auto for_each_key = [&](auto visit) {
      for (int i = thread_index(); i < job_.teams.size * capacity; i += thread_count()) visit(lists[i]);
    };
    const Key<Real> floor = block_cutoff<Real>(capacity, thread_count(), for_each_key, 1);
    Key<Real>* best = own_.keys;
    const int size = block_append([&](auto next_slot) {
      for_each_key([&](Key<Real> key) {
        if (key >= floor) best[next_slot()] = key;
      });
    });
    const Key<Real> key = thread_index() < size ? best[thread_index()] : 0;
    const int row = block_rank(key, size, space_.band.sort);
    if (key && row < capacity) kept_.keys[row] = key;
    __syncthreads();
    return lesser(size, capacity);
  }

  SSD_DEVICE void write(int count) const {
    const Detections& out = job_.args.out;
    const int rows = out.boxes.size[1];
#pragma unroll 1
    for (int row = thread_index(); row < rows; row += thread_count()) {
      const int64_t place = int64_t{own_.image} * rows + row;
      const Key<Real> key = row < count ? kept_.keys[row] : 0;
      const Box<Real> box = key ? final_box(key) : Box<Real>{};
      out.boxes.as<Quad<Real>>()[place] = {box.x1, box.y1, box.x2, box.y2};
      out.scores.as<Real>()[place] = key ? value_of<Real>(key) : 0;
      out.labels.as<int64_t>()[place] = key ? all_.column_of(key) : -1;
      out.indices.as<int64_t>()[place] = key ? all_.prior_of(key) : -1;
    }
    if (thread_index() == 0) out.counts.as<int64_t>()[own_.image] = count;
  }

  const Detection<Real>& job_;
  const Candidates<Real>& all_;
  Workspace<Real>& space_;
  const Territory<Real>& own_;
  const KeptList<Real>& kept_;
  int open_classes_;  // those that have not used up their top_k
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
  const Member& member = job.teams.join();
  if (member.rank >= 0) ImageDetector<Real, kSoft>(job).run(member);
}

// How many classes each member of a team takes. With all of them, an image has one block.
int64_t classes_per_member(const DetectArgs& args, int64_t classes, int64_t most_kept, int threads) {
  constexpr int64_t kLeastPairs = 16384, kLargestTeam = 32, kEnoughBlocks = 128;
  const Selection& selection = args.selection;
  const bool can_split = !selection.class_agnostic && selection.soft == Soft::none && most_kept > 0 &&
                         most_kept <= threads && args.scores.size[1] * classes >= kLeastPairs;
  return ceil_div(classes, can_split ? std::clamp<int64_t>(kEnoughBlocks / args.scores.size[0], 1, kLargestTeam) : 1);
}

// How many pairs the first band aims at. It gets at least 7/8 of that.
int64_t first_depth(int64_t most_kept, int64_t most_candidates, int64_t classes, int threads) {
  // Most images reach K detections within 3 K candidates and a few hundred, and one chunk is much quicker than two.
  const int64_t one_chunk = greater(threads, 512) * 15 / 16;
  const int64_t depth = greater(lesser(3 * most_kept + 360, one_chunk), 2 * most_kept);
  return classes == 1 ? lesser(depth, most_candidates * 8 / 7 + 64) : depth;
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

  job.first_depth =
      lesser<int64_t>(first_depth(most_kept, most_candidates, classes, threads), BandReader<Real>::kMostDepth);
  job.first_room = ceil_div(job.first_depth, threads) * threads;
  // A band costs a few passes over the scores at worst, so the largest must hold a fixed share of them.
  constexpr int64_t kLeastCapacity = 8192, kMostBands = 32;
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
