// One prior's logits or scores, shared among a few neighbouring lanes. A warp thus reads a few whole rows at once,
// with all its loads in flight together. Which lane takes which column depends on neither strides nor stored type.
#pragma once

#include "cuda/collectives.h"
#include "cuda/storage.h"

namespace ssd::cuda {

// Columns that a lane keeps in registers. Of a row over 32 times as long, the rest is read again in each pass.
template <class Real>
constexpr int kHeld = sizeof(Real) == 4 ? 12 : 4;

// A [B, P, C] tensor, and how its rows are shared out.
template <class Real>
struct Rows {
  View view;
  int columns, element_bytes;
  int shift;     // a row has 1 << shift lanes
  int64_t step;  // bytes from one of a lane's columns to its next

  Rows() = default;
  explicit Rows(const View& view)
      : view(view),
        columns(view.size[2]),
        element_bytes(element_size(view.dtype)),
        shift(__builtin_ctz(doubled_to(ceil_div(columns, kHeld<Real>), 1, kWarp))),
        step((view.stride[2] << shift) * element_bytes) {}

  SSD_SHARED int per_warp() const { return kWarp >> shift; }
  SSD_DEVICE int row_in_warp() const { return lane_index() >> shift; }
  SSD_DEVICE int lane_in_row() const { return lane_index() & ((1 << shift) - 1); }
};

template <class Real>
struct Softmax {
  Real peak, sum;  // the greatest logit, and the sum of all weights
  SSD_DEVICE Real weight(Real logit) const { return Math<Real>::exp(logit - peak); }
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

// All but `for_each` need the whole warp.
template <class Real>
class Row {
 public:
  SSD_DEVICE Row(const Rows<Real>& rows, int64_t image, int prior)
      : rows_(rows),
        start_(rows.view.template as<char>() + rows.view.offset(image, prior, rows.lane_in_row()) * rows.element_bytes),
        last_slot_((rows.columns - 1 - rows.lane_in_row()) >> rows.shift) {
    fetch(0, held_);
  }

  // Calls `visit(column, value)` for this lane's columns.
  template <class Visit>
  SSD_DEVICE void for_each(Visit visit) const {
    for_each_slot([&](int slot, Real value) {
      if (slot <= last_slot_) visit(column_in(slot), value);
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
    for_each_slot([&](int slot, Real value) { own.add(function(value), slot); });
    return merged(own);
  }

  // The sum is NaN if a logit is NaN or +inf, or all are -inf. Can also give the leading weights past column 0.
  SSD_DEVICE Softmax<Real> softmax(Leaders<Real>* foreground = nullptr) const {
    Softmax<Real> result{-INFINITY, 0};
    for_each_slot([&](int, Real logit) { result.peak = std::fmax(result.peak, logit); });
    result.peak = reduce(result.peak, Greatest{});
    Leaders<Real> own;
    for_each_slot([&](int slot, Real logit) {
      const Real weight = result.weight(logit);
      result.sum += weight;
      if (slot > 0 || rows_.lane_in_row() > 0) own.add(weight, slot);
    });
    result.sum = reduce(result.sum, Sum{});
    if (foreground) *foreground = merged(own);
    return result;
  }

 private:
  SSD_DEVICE int column_in(int slot) const { return (slot << rows_.shift) + rows_.lane_in_row(); }

  // Slots past the end of the row get -inf, which saves most passes a test per value.
  template <int kCount>
  SSD_DEVICE void fetch(int first_slot, Real (&values)[kCount]) const {
    with_elements<Real>(rows_.view, [&](auto* typed) {
      using Stored = std::remove_pointer_t<decltype(typed)>;
      Stored stored[kCount];
      const char* source = start_ + first_slot * rows_.step;
#pragma unroll
      for (int k = 0; k < kCount; ++k, source += rows_.step) {
        stored[k] = k <= last_slot_ - first_slot ? *reinterpret_cast<const Stored*>(source) : Stored(-INFINITY);
      }
      // Converting in a second loop keeps the first free of anything that waits for a load.
#pragma unroll
      for (int k = 0; k < kCount; ++k) values[k] = stored[k];
    });
  }

  template <class Visit>
  SSD_DEVICE void for_each_slot(Visit visit) const {
    constexpr int kInFlight = 4;
#pragma unroll
    for (int slot = 0; slot < kHeld<Real>; ++slot) visit(slot, held_[slot]);
#pragma unroll 1
    for (int slot = kHeld<Real>; slot <= last_slot_; slot += kInFlight) {
      Real values[kInFlight];
      fetch(slot, values);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) visit(slot + k, values[k]);
    }
  }

  // `own` has a slot in place of its column.
  SSD_DEVICE Leaders<Real> merged(Leaders<Real> own) const {
    own.column = column_in(own.column);
    return reduce(own, [](Leaders<Real> a, const Leaders<Real>& b) {
      a.add(b.first, b.column);
      a.second = std::fmax(a.second, b.second);
      return a;
    });
  }

  const Rows<Real>& rows_;
  const char* start_;
  int last_slot_;
  Real held_[kHeld<Real>];
};

// A launch that reduces every row to a summary. A warp reads a few rounds of rows, and each round's summaries stay
// with different lanes, so that the work on them that follows is done for all rounds at once.
template <class Real>
struct RowScan {
  static constexpr int kMostThreads = 128;
  Rows<Real> rows;
  int priors, rounds, threads, blocks_per_image;

  RowScan() = default;
  explicit RowScan(const View& view) : rows(view), priors(view.size[1]) {
    // Rounds run one after another, so they pay only where there are warps enough to fill a large GPU.
    constexpr int64_t kEnoughWarps = 8192, kMostRounds = 4;
    const int64_t warps = view.size[0] * priors / rows.per_warp();
    rounds = greater<int64_t>(1, lesser(warps / kEnoughWarps, lesser<int64_t>(kMostRounds, 1 << rows.shift)));
    threads = doubled_to(ceil_div(priors, rounds * rows.per_warp()) * kWarp, kWarp, kMostThreads);
    blocks_per_image = ceil_div(priors, rounds * rows.per_warp() * (threads / kWarp));
  }

  SSD_DEVICE unsigned image_in_launch() const { return blockIdx.x / blocks_per_image; }

  // The prior whose summary this thread gets, or -1.
  SSD_DEVICE int own_prior() const {
    const int round = rows.lane_in_row();
    return round < rounds && prior_in(round) < priors ? prior_in(round) : -1;
  }

  template <class Summary, class Summarise>
  SSD_DEVICE Summary own_summary(int64_t image, Summarise summarise) const {
    Summary own{};
    for (int round = 0; round < rounds; ++round) {
      const int prior = lesser(prior_in(round), priors - 1);
      const Summary summary = summarise(Row<Real>(rows, image, prior), prior);
      if (round == rows.lane_in_row()) own = summary;
    }
    return own;
  }

 private:
  SSD_DEVICE int prior_in(int round) const {
    const int warp = blockIdx.x % blocks_per_image * warp_count() + warp_index();
    return (warp * rounds + round) * rows.per_warp() + rows.row_in_warp();
  }
};

}  // namespace ssd::cuda
