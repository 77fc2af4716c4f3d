// One prior's logits or scores, shared among a few neighbouring lanes, so that a warp works on a few whole rows at
// once. Which lane takes which column depends on neither strides nor stored type, and so neither does any sum.
#pragma once

#include <cfloat>

#include "cuda/collectives.h"
#include "cuda/storage.h"

namespace ssd::cuda {

// The most columns that a lane takes, until a row has a whole warp.
template <class Real>
constexpr int kPerLane = 128 / sizeof(Real);

// A [B, P, C] tensor, and how its rows are shared out. A row's lanes take its columns in turn, one for each of their
// slots. The row is aligned to the end, so only slot 0 can be empty, and no other needs a test.
template <class Real>
struct Rows {
  View view;
  int columns;
  int shift;                                               // a row has 1 << shift lanes
  int slots;                                               // of each lane
  int empty;                                               // lanes that have no column in slot 0
  int64_t image_step, prior_step, column_step, slot_step;  // in bytes

  Rows() = default;
  // Fewer columns for each lane suit rows that are read out of order: more lanes then read neighbouring bytes.
  explicit Rows(const View& view, int per_lane = kPerLane<Real>)
      : view(view),
        columns(view.size[2]),
        shift(__builtin_ctz(doubled_to(ceil_div(columns, per_lane), 1, kWarp))),
        slots(ceil_div(columns, 1 << shift)),
        empty((slots << shift) - columns),
        image_step(view.stride[0] * element_size(view.dtype)),
        prior_step(view.stride[1] * element_size(view.dtype)),
        column_step(view.stride[2] * element_size(view.dtype)),
        slot_step(column_step << shift) {}

  SSD_SHARED int per_warp() const { return kWarp >> shift; }
  SSD_DEVICE int row_in_warp() const { return lane_index() >> shift; }
  SSD_DEVICE int lane_in_row() const { return lane_index() & ((1 << shift) - 1); }
  SSD_DEVICE int column_in(int slot) const { return (slot << shift) + lane_in_row() - empty; }
  SSD_DEVICE const char* address(int64_t image, int prior) const {
    return view.as<char>() + image * image_step + prior * prior_step;
  }
};

template <class Real>
struct Softmax {
  Real peak, sum;  // the greatest logit, and the sum of all weights

  // The GPU has one instruction for a power of 2. The product adds an ulp of error for every 6 below the peak.
  SSD_DEVICE Real weight(Real logit) const { return std::exp2(exponent(logit)); }

  // At least the weight of any logit up to this one, although the power's last bit is not sure to be monotonic.
  SSD_DEVICE Real weight_bound(Real logit) const { return std::exp2(exponent(logit) + Real(0x1p-14)); }

  // The sum is at least 1, where the GPU's own logarithm is about as exact as the sum itself.
  SSD_DEVICE Real log_sum() const {
    if constexpr (sizeof(Real) == 4) return __logf(sum);
    return Math<Real>::log(sum);
  }

  SSD_DEVICE void raise_peak(Real higher) {
    sum *= Softmax{higher}.weight(peak);
    peak = higher;
  }

 private:
  SSD_DEVICE Real exponent(Real logit) const { return (logit - peak) * Real(1.4426950408889634); }
};

// The two greatest of some values, and the column of the first. NaN is passed over, but may raise the second.
template <class Real>
struct Leaders {
  Real first = -INFINITY, second = -INFINITY;
  int column = 0;

  SSD_DEVICE void add(Real value, int at) {
    if (value > first) column = at;
    second = std::fmax(second, std::fmin(first, value));
    first = std::fmax(first, value);
  }
};

// A lane's share of a row. All but `for_each` need the whole warp.
template <class Real>
class Row {
 public:
  SSD_DEVICE Row(const Rows<Real>& rows, const char* address)
      : rows_(rows), start_(address + rows.column_in(0) * rows.column_step) {}
  SSD_DEVICE Row(const Rows<Real>& rows, int64_t image, int prior) : Row(rows, rows.address(image, prior)) {}

  // Calls `visit(column, value)` for this lane's columns.
  template <class Visit>
  SSD_DEVICE void for_each(Visit visit) const {
    if (rows_.column_in(0) >= 0) visit(rows_.column_in(0), head());
    for_each_run<4>([&](int slot, const auto& values) {
#pragma unroll
      for (const Real value : values) visit(rows_.column_in(slot++), value);
    });
  }

  template <class T, class Combine>
  SSD_DEVICE T reduce(T value, Combine combine) const {
    return warp_reduce(value, combine, 1 << rows_.shift);
  }

  // The leaders among `function(value)`, for a function that takes -inf to -inf.
  template <class Function>
  SSD_DEVICE Leaders<Real> leaders(Function function) const {
    Leaders<Real> own;
    own.add(function(head()), 0);
    for_each_run<kLongestRun>([&](int slot, const auto& values) { add_run(own, slot, values, function); });
    return merged(own);
  }

  // Reads the row once: the sum so far is scaled down whenever a run raises the peak. It is NaN if a logit is NaN or
  // +inf, and 0 if all are -inf.
  //
  // Can also give the logit in column 0, and the leading weights past it. The second is then an upper bound, and so is
  // the first where the two are equal.
  SSD_DEVICE Softmax<Real> softmax(Leaders<Real>* foreground = nullptr, Real* background = nullptr) const {
    const Real first = head();
    Softmax<Real> result{std::fmax(first, Real(sizeof(Real) == 4 ? -FLT_MAX : -DBL_MAX))};
    result.sum = result.weight(first);
    Leaders<Real> own;
    if (rows_.column_in(0) > 0) own.add(first, 0);
    for_each_run<kLongestRun>([&](int slot, const auto& logits) {
      Real peak = result.peak;
      if (foreground) {
        add_run(own, slot, logits, [](Real logit) { return logit; });
        peak = std::fmax(peak, own.first);
      } else {
#pragma unroll
        for (const Real logit : logits) peak = std::fmax(peak, logit);
      }
      result.raise_peak(peak);
#pragma unroll
      for (const Real logit : logits) result.sum += result.weight(logit);
    });
    if (background) *background = first;
    if (rows_.shift > 0) {
      result.raise_peak(reduce(result.peak, [](Real a, Real b) { return std::fmax(a, b); }));
      result.sum = reduce(result.sum, Sum{});
      if (background) *background = from_lane(first, lane_index() - rows_.column_in(0));
    }
    if (foreground) {
      own = merged(own);
      const Real second = result.weight_bound(own.second);
      *foreground = {std::fmax(result.weight(own.first), second), second, own.column};
    }
    return result;
  }

 private:
  static constexpr int kLongestRun = sizeof(Real) == 4 ? 16 : 4;

  template <int kLength>
  SSD_DEVICE void fetch(const char*& source, Real (&values)[kLength]) const {
    with_elements<Real>(rows_.view, [&](auto* typed) {
      using Stored = std::remove_pointer_t<decltype(typed)>;
#pragma unroll
      for (Real& value : values) value = *reinterpret_cast<const Stored*>(source), source += rows_.slot_step;
    });
  }

  // The value in slot 0, or -inf if it is empty.
  SSD_DEVICE Real head() const {
    Real value[] = {-INFINITY};
    if (const char* source = start_; rows_.column_in(0) >= 0) fetch(source, value);
    return value[0];
  }

  // Calls `visit(first_slot, values)` on the slots past the first, in runs whose loads are in flight together. Runs
  // halve in length towards the end, so that unrolled code fits any length of row with no test for each value.
  template <int kLength, class Visit>
  SSD_DEVICE void for_each_run(Visit visit) const {
    int slot = 1;
    const char* source = start_ + rows_.slot_step;
#pragma unroll 1
    while (slot + kLength <= rows_.slots) visit_run<kLength>(slot, source, visit);
    visit_rest<kLength / 2>(slot, source, visit);
  }

  template <int kLength, class Visit>
  SSD_DEVICE void visit_rest(int& slot, const char*& source, Visit visit) const {
    if (slot + kLength <= rows_.slots) visit_run<kLength>(slot, source, visit);
    if constexpr (kLength > 1) visit_rest<kLength / 2>(slot, source, visit);
  }

  template <int kLength, class Visit>
  SSD_DEVICE void visit_run(int& slot, const char*& source, Visit visit) const {
    Real values[kLength];
    fetch(source, values);
    visit(slot, values);
    slot += kLength;
  }

  // `own` has a slot in place of its column. It counts from the run's start meanwhile, which saves a sum for each
  // value.
  template <int kLength, class Function>
  static SSD_DEVICE void add_run(Leaders<Real>& own, int slot, const Real (&values)[kLength], Function function) {
    own.column -= slot;
#pragma unroll
    for (int k = 0; k < kLength; ++k) own.add(function(values[k]), k);
    own.column += slot;
  }

  SSD_DEVICE Leaders<Real> merged(Leaders<Real> own) const {
    own.column = rows_.column_in(own.column);
    return reduce(own, [](Leaders<Real> a, const Leaders<Real>& b) {
      a.add(b.first, b.column);
      a.second = std::fmax(a.second, b.second);
      return a;
    });
  }

  const Rows<Real>& rows_;
  const char* start_;  // of slot 0
};

// A launch that reduces every row to a summary. A warp reads a few rounds of rows, and each round's summaries stay
// with different lanes, so that the work on them that follows is done for all rounds at once.
template <class Real>
struct RowScan {
  static constexpr int kMostThreads = 128;

  Rows<Real> rows;
  int priors, rounds, threads, blocks_per_image;
  int row_bytes;  // if the rows lie end to end and go through shared memory, else 0

  RowScan() = default;
  explicit RowScan(const View& view) : rows(view), priors(view.size[1]) {
    // Rounds run one after another, so they pay only where there are warps enough to fill a large GPU.
    constexpr int64_t kEnoughWarps = 4096, kMostRounds = 4;
    const int64_t warps = view.size[0] * priors / rows.per_warp();
    rounds = greater<int64_t>(1, lesser(warps / kEnoughWarps, lesser<int64_t>(kMostRounds, 1 << rows.shift)));
    threads = doubled_to(ceil_div(priors, rounds * rows.per_warp()) * kWarp, kWarp, kMostThreads);
    blocks_per_image = ceil_div(priors, rounds * rows.per_warp() * (threads / kWarp));
    // The loads of very short rows, and of those that fill a warp, are next to each other as they are.
    const bool is_dense = view.stride[2] == 1 && view.stride[1] == rows.columns;
    row_bytes = is_dense && rows.columns > 4 && rows.per_warp() > 1 ? rows.prior_step : 0;
  }

  SSD_DEVICE unsigned image_in_launch() const { return blockIdx.x / blocks_per_image; }

  SSD_DEVICE int warp_in_image() const {
    return (blockIdx.x - image_in_launch() * blocks_per_image) * warp_count() + warp_index();
  }

  // The prior whose summary this thread gets, or -1.
  SSD_DEVICE int own_prior() const {
    const int round = rows.lane_in_row(), prior = first_in(round) + rows.row_in_warp();
    return round < rounds && prior < priors ? prior : -1;
  }

  template <class Summary, class Summarise>
  SSD_DEVICE Summary own_summary(int64_t image, Summarise summarise) const {
    Summary own{};
    int first = first_in(0);
#pragma unroll 1
    for (int round = 0; round < rounds && first < priors; ++round, first += rows.per_warp()) {
      const int count = lesser(rows.per_warp(), priors - first), row = lesser(rows.row_in_warp(), count - 1);
      const char* start = rows.address(image, first);
      if (row_bytes) start = staged(start, count * row_bytes, first, count);
      const Summary summary = summarise(Row<Real>(rows, start + row * rows.prior_step), first + row);
      if (round == rows.lane_in_row()) own = summary;
    }
    return own;
  }

 private:
  using Piece = Quad<unsigned>;
  struct Stage {
    Piece of[kMostThreads / kWarp][kWarp * kPerLane<Real> * sizeof(Real) / sizeof(Piece) + 1];
  };

  SSD_DEVICE int first_in(int round) const { return (warp_in_image() * rounds + round) * rows.per_warp(); }

  // Copies the warp's rows to shared memory in aligned pieces of 16 bytes, and gives where they now start. They stay
  // where they are if a piece would reach outside the image's rows.
  SSD_DEVICE const char* staged(const char* start, int bytes, int first, int count) const {
    constexpr int kInFlight = 3;
    const unsigned lead = reinterpret_cast<uintptr_t>(start) % sizeof(Piece), end = lead + bytes;
    if ((first == 0 && lead) || (priors - first - count < 2 && end % sizeof(Piece))) return start;
    const Piece* source = reinterpret_cast<const Piece*>(start - lead) + lane_index();
    Piece *const stage = shared<Stage>().of[warp_index()], *target = stage + lane_index();
    __syncwarp();
#pragma unroll 1
    for (int left = (end + sizeof(Piece) - 1) / sizeof(Piece) - lane_index(); left > 0; left -= kInFlight * kWarp) {
      Piece pieces[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (left > k * kWarp) pieces[k] = source[k * kWarp];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (left > k * kWarp) target[k * kWarp] = pieces[k];
      }
      source += kInFlight * kWarp, target += kInFlight * kWarp;
    }
    __syncwarp();
    return reinterpret_cast<const char*>(stage) + lead;
  }
};

}  // namespace ssd::cuda
