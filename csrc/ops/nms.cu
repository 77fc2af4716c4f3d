// NMS in linear memory. The boxes are sorted, then decided in batches, with a block for each word of 32 boxes. A box's
// rivals are the better ones that overlap it too much, and it is kept exactly when none of its rivals is.
//
// A block tests its word against the boxes kept from earlier batches, sifts the earlier words of its own batch, and
// then follows their fates until its own are settled. Blocks take their words in the order in which they start, so a
// block only ever waits for ones that are running or done.
#include <utility>

#include "cuda/box_table.h"
#include "cuda/ops.h"
#include "cuda/sieve.h"
#include "cuda/sort.h"

namespace ssd::cuda {
namespace {

constexpr int kRun = 512;
constexpr int kWays = 16;  // runs merged in one launch
constexpr int kThreads = 512;
constexpr int kMostWords = 256;  // in a batch
// Up to this many kept boxes, sifting them all is quicker than the table.
constexpr int kFewKept = 2048;

// What is known of a word's boxes. It is read and written whole.
struct Fates {
  unsigned kept, suppressed;

  SSD_DEVICE unsigned open() const { return ~(kept | suppressed); }
};

template <class Real>
struct Suppression {
  NmsArgs args;
  Real threshold;
  int count;
  int batch_words;
  Key<Real>*keys, *spare_keys;
  // In the order of the keys:
  Quad<Real>* corners;
  Core* cores;
  int64_t* groups;  // null if all boxes are one group
  uint64_t* fates;  // of each word

  int* kept;         // places in that order
  int* kept_counts;  // before each batch, and after the last
  BoxTable<Real> table;
  int* started_words;

  SSD_DEVICE int64_t group(int place) const { return groups ? groups[place] : 0; }
  static SSD_DEVICE unsigned hash(int64_t group) { return mix(group, group >> 32); }

  SSD_DEVICE Fates read_fates(int word) const {
    const uint64_t both = static_cast<const volatile uint64_t*>(fates)[word];
    return {static_cast<unsigned>(both), static_cast<unsigned>(both >> 32)};
  }
  SSD_DEVICE void publish(int word, Fates known) const {
    static_cast<volatile uint64_t*>(fates)[word] = uint64_t{known.suppressed} << 32 | known.kept;
  }

  // The step of the sort that leaves a single run also gathers the boxes, and clears what the batches fill in.
  SSD_DEVICE void put(int place, Key<Real> key, bool last_step) const {
    keys[place] = key;
    if (!last_step) return;
    const MeasuredBox<Real> box = measure(load_four<Real>(args.boxes, 0, index_of(key)));
    corners[place] = corners_of(box);
    cores[place] = core_of(box, threshold);
    if (groups) groups[place] = args.groups.at<int64_t>(0, 0, index_of(key));
    if (place % kWarp == 0) fates[place / kWarp] = 0;
    if (place == 0) *started_words = kept_counts[0] = 0;
  }
};

// A block owns a run, and a thread a key.
template <class Real>
__global__ void __launch_bounds__(kRun) sort_runs(const __grid_constant__ Suppression<Real> job) {
  const int first = blockIdx.x * kRun, i = first + thread_index();
  job.table.clear(i, gridDim.x * kRun);
  const Key<Real> key = make_key(load<Real>(job.args.scores, 0, 0, lesser(i, job.count - 1)), i);
  const int rank = block_rank(key, lesser(kRun, job.count - first), shared<SortSpace<Key<Real>>>());
  if (i < job.count) job.put(first + rank, key, gridDim.x == 1);
}

struct Ranks {
  int of[kWarp];
};

// A block owns 32 keys, and each of its warps searches one of the runs that are merged with theirs.
template <class Real>
__global__ void __launch_bounds__(kWays* kWarp) merge_runs(const __grid_constant__ Suppression<Real> job, int run) {
  auto& ranks = shared<Ranks>();
  if (warp_index() == 0) ranks.of[lane_index()] = 0;
  __syncthreads();
  const int i = blockIdx.x * kWarp + lane_index(), first = i & -(run * kWays), start = first + warp_index() * run;
  const Key<Real> key = job.spare_keys[lesser(i, job.count - 1)];
  const int rank =
      start == (i & -run) ? i - start : count_greater(job.spare_keys + start, lesser(run, job.count - start), key);
  atomicAdd(&ranks.of[lane_index()], rank);
  __syncthreads();
  if (warp_index() == 0 && i < job.count) job.put(first + ranks.of[lane_index()], key, run * kWays >= job.count);
}

// A block's word, in shared memory. Masks have a bit for each of its boxes.
template <class Real>
struct Word {
  int number;
  Quad<Real> corners[kWarp];
  int64_t groups[kWarp];
  PlaceSieve<1> places;
  GroupSieve<1> group_hashes;
  unsigned inner_rivals[kWarp];  // of each box, within the word
  unsigned beaten;               // by a kept box of an earlier word
  unsigned blocked;              // by an open one, in this round
  unsigned open;
  // For the earlier boxes and words of the batch:
  unsigned suspects[kMostWords * kWarp];  // the boxes that each might still suppress
  Fates earlier[kMostWords];
};

template <class Real>
class WordDecider {
 public:
  SSD_DEVICE WordDecider(const Suppression<Real>& job, int batch)
      : job_(job), word_(shared<Word<Real>>()), batch_(batch), first_word_(batch * job.batch_words) {
    if (thread_index() == 0) word_.number = atomicAdd(job.started_words, 1);
    __syncthreads();
    earlier_words_ = word_.number - first_word_;
    place_ = lesser(word_.number * kWarp + lane_index(), job.count - 1);
  }

  SSD_DEVICE void run() {
    load_word();
    if (batch_ > 0) meet_kept_boxes();
    const unsigned kept = settle(sift_batch());
    if (warp_index() == 0) write(kept);
  }

 private:
  SSD_DEVICE void load_word() {
    const int first = word_.number * kWarp;
    const MeasuredBox<Real> box = with_area(job_.corners[place_]);
    const int64_t group = job_.group(place_);
    for (int lane = warp_index(); lane < lesser(kWarp, job_.count - first); lane += kThreads / kWarp) {
      const unsigned rivals = ballot(lane_index() < lane && are_rivals(box, group, first + lane));
      if (lane_index() == 0) word_.inner_rivals[lane] = rivals;
    }
    if (warp_index() == 0) {
      const Real score = value_of<Real>(job_.keys[place_]);
      const unsigned absent = ballot(first + lane_index() >= job_.count || score != score);
      word_.corners[lane_index()] = corners_of(box), word_.groups[lane_index()] = group;
      if (lane_index() == 0) word_.beaten = absent, word_.blocked = 0, word_.open = kAllLanes;
    }
    if (first > 0) {
      word_.places.lay_out(job_.cores[place_]);
      if (job_.groups && warp_index() == 1) word_.group_hashes.add(0, job_.hash(group));
    }
    __syncthreads();
  }

  SSD_DEVICE bool are_rivals(const MeasuredBox<Real>& box, int64_t group, int other) const {
    return iou(box, with_area(job_.corners[other])) > job_.threshold && job_.group(other) == group;
  }

  SSD_DEVICE unsigned suspects_of(int other) const {
    const unsigned bits = word_.places.suspects(word_.places.query(job_.cores[other]), 0);
    return job_.groups ? bits & word_.group_hashes.suspects(job_.hash(job_.groups[other]), 0) : bits;
  }

  SSD_DEVICE unsigned rivals_among(unsigned suspects, int other) const {
    if (!suspects) return 0;
    const MeasuredBox<Real> box = with_area(job_.corners[other]);
    const int64_t group = job_.group(other);
    unsigned rivals = 0;
    for (unsigned bit; suspects; suspects ^= bit) {
      const int lane = kWarp - 1 - __clz(suspects);
      bit = 1u << lane;
      if ((iou(box, with_area(word_.corners[lane])) > job_.threshold) & (word_.groups[lane] == group)) rivals |= bit;
    }
    return rivals;
  }

  // With the table, each lane has its own box and the warps share its search. Otherwise a thread takes kept boxes.
  SSD_DEVICE void meet_kept_boxes() {
    constexpr int kLeastSteps = 16, kSiftedPerStep = 128;
    const int count = job_.kept_counts[batch_];
    unsigned beaten = 0;
    bool must_sift = true;
    if (count > kFewKept) {
      const MeasuredBox<Real> box = with_area(word_.corners[lane_index()]);
      const int64_t group = word_.groups[lane_index()];
      const Search search = job_.table.search(box, job_.hash(group), job_.threshold, warp_index(), kThreads / kWarp,
                                              kLeastSteps + count / kSiftedPerStep,
                                              [&](int other) { return are_rivals(box, group, other); });
      beaten = ballot(search == Search::found);
      must_sift = __syncthreads_or(search == Search::abandoned);
    }
    for (int i = thread_index(); must_sift && i < count; i += kThreads) {
      const int other = job_.kept[i];
      beaten |= rivals_among(suspects_of(other) & ~beaten, other);
    }
    if (beaten) atomicOr(&word_.beaten, beaten);
    __syncthreads();
  }

  // A thread takes every kThreads-th of the batch's earlier boxes. It gets a bit for each that has suspects.
  SSD_DEVICE unsigned sift_batch() {
    const unsigned open = ~word_.beaten;
    unsigned busy = 0, bit = 1;
    for (int i = thread_index(); open && i < earlier_words_ * kWarp; i += kThreads, bit <<= 1) {
      const unsigned suspects = word_.suspects[i] = suspects_of(first_word_ * kWarp + i) & open;
      if (suspects) busy |= bit;
    }
    return busy;
  }

  // Each round reads the earlier words' fates and publishes what follows from them, so the number of rounds depends
  // on the longest chain of boxes, and not of words. It ends when they are all settled. Warp 0 gets the kept boxes.
  SSD_DEVICE unsigned settle(unsigned busy) {
    Fates own{};
    for (bool waiting = true; waiting;) {
      const bool reads = thread_index() < earlier_words_;
      if (reads) word_.earlier[thread_index()] = job_.read_fates(first_word_ + thread_index());
      waiting = __syncthreads_or(reads && word_.earlier[thread_index()].open());
      if (busy) busy = follow_fates(busy);
      __syncthreads();
      if (warp_index() == 0 && own.open()) own = settle_within_word(own);
    }
    return own.kept;
  }

  // One open rival is enough to block a box, so its other suspects are left untested for now.
  SSD_DEVICE unsigned follow_fates(unsigned busy) {
    unsigned beaten = 0, blocked = 0;
    for (unsigned left = busy; left; left &= left - 1) {
      const int turn = __ffs(left) - 1, i = turn * kThreads + thread_index();
      const Fates fates = word_.earlier[i / kWarp];
      const bool is_kept = fates.kept >> lane_index() & 1, is_suppressed = fates.suppressed >> lane_index() & 1;
      const unsigned suspects = is_suppressed ? 0 : word_.suspects[i] & word_.open & ~beaten;
      const unsigned untested = is_kept ? 0 : suspects & blocked;
      const unsigned rivals = rivals_among(suspects ^ untested, first_word_ * kWarp + i);
      (is_kept ? beaten : blocked) |= rivals;
      if (!(word_.suspects[i] = is_kept ? 0 : rivals | untested)) busy ^= 1u << turn;
    }
    if (beaten) atomicOr(&word_.beaten, beaten);
    if (blocked) atomicOr(&word_.blocked, blocked);
    return busy;
  }

  SSD_DEVICE Fates settle_within_word(Fates own) {
    own.suppressed |= word_.beaten;
    const bool is_open = own.open() >> lane_index() & 1, is_free = is_open && !(word_.blocked >> lane_index() & 1);
    const unsigned rivals = is_open ? word_.inner_rivals[lane_index()] : 0;
    for (unsigned before = 0; own.open() != before && own.open();) {
      before = own.open();
      own.kept |= ballot(is_free && !(rivals & ~own.suppressed));
      own.suppressed |= ballot(rivals & own.kept);
    }
    __syncwarp();
    if (lane_index() == 0) job_.publish(word_.number, own), word_.blocked = 0, word_.open = own.open();
    return own;
  }

  SSD_DEVICE void write(unsigned kept) const {
    int before = 0;
    for (int i = lane_index(); i < earlier_words_; i += kWarp) before += __popc(word_.earlier[i].kept);
    before = warp_reduce(before, Sum{}) + job_.kept_counts[batch_];
    if (kept >> lane_index() & 1) {
      const int row = before + __popc(kept & lower_lanes());
      job_.args.out.template as<int64_t>()[row] = index_of(job_.keys[place_]);
      job_.kept[row] = place_;
    }
    if (lane_index() == 0 && earlier_words_ == gridDim.x - 1) job_.kept_counts[batch_ + 1] = before + __popc(kept);
  }

  const Suppression<Real>& job_;
  Word<Real>& word_;
  const int batch_, first_word_;
  int earlier_words_;  // in the batch
  int place_;          // of this lane's box
};

template <class Real>
__global__ void __launch_bounds__(kThreads, kWideBlock<Real> / kThreads)
    decide_batch(const __grid_constant__ Suppression<Real> job, int batch) {
  WordDecider<Real>(job, batch).run();
}

// A thread owns one of the boxes that the batch has kept.
template <class Real>
__global__ void __launch_bounds__(kThreads) enter_batch(const __grid_constant__ Suppression<Real> job, int batch) {
  const int row = job.kept_counts[batch] + grid_thread_index();
  if (row >= job.kept_counts[batch + 1]) return;
  const int place = job.kept[row];
  job.table.add(place, with_area(job.corners[place]), job.hash(job.group(place)));
}

template <class Real>
int64_t run(const NmsArgs& args, Context& context) {
  const int count = args.scores.size[2];
  if (count == 0) return 0;
  const int words = ceil_div(count, kWarp), batch_words = ceil_div(words, ceil_div(words, kMostWords));
  const int batches = ceil_div(words, batch_words);
  Suppression<Real> job{args, static_cast<Real>(args.iou_threshold), count, batch_words};
  Gpu gpu(context);
  gpu.allocate([&](auto take) {
    take(job.keys, count);
    take(job.spare_keys, count);
    take(job.corners, count);
    take(job.cores, count);
    if (args.groups.data) take(job.groups, count);
    take(job.fates, words);
    take(job.kept, count);
    take(job.kept_counts, batches + 1);
    job.table.allocate(take, 1, (batches - 1) * batch_words * kWarp);  // the last batch adds none
    take(job.started_words, 1);
  });

  gpu.launch(sort_runs<Real>, ceil_div(count, kRun), doubled_to(count, kWarp, kRun), job);
  for (int run = kRun; run < count; run *= kWays) {
    std::swap(job.keys, job.spare_keys);
    gpu.launch(merge_runs<Real>, words, lesser<int>(ceil_div(count, run), kWays) * kWarp, job, run);
  }
  for (int batch = 0; batch < batches; ++batch) {
    if (batch > 0) gpu.launch(enter_batch<Real>, ceil_div(batch_words * kWarp, kThreads), kThreads, job, batch - 1);
    gpu.launch(decide_batch<Real>, lesser(batch_words, words - batch * batch_words), kThreads, job, batch);
  }
  return gpu.read(job.kept_counts + batches);
}

}  // namespace

int64_t nms(const NmsArgs& args, Context& context) {
  return (any_float64(args.boxes, args.scores) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
