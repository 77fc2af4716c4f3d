// Steps that a whole warp or block takes together. Every thread of it must make the call.
// Reductions combine in a fixed order, so floating-point sums repeat bit for bit.
#pragma once

#include <cstring>

#include "cuda/grid.h"

namespace ssd::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

struct Sum {
  template <class T>
  SSD_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Greatest {
  template <class T>
  SSD_DEVICE T operator()(T a, T b) const {
    return greater(a, b);
  }
};

struct Least {
  template <class T>
  SSD_DEVICE T operator()(T a, T b) const {
    return lesser(a, b);
  }
};

SSD_DEVICE unsigned ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

SSD_DEVICE unsigned lower_lanes() { return (1u << lane_index()) - 1; }

// The value that another lane holds, of any type made of 32-bit words.
template <class T>
SSD_DEVICE T from_lane(T value, int lane) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(kAllLanes, word, lane);
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

SSD_DEVICE __uint128_t from_lane(__uint128_t value, int lane) {  // memcpy would take this one through the stack
  return __uint128_t{from_lane<uint64_t>(value >> 64, lane)} << 64 | from_lane<uint64_t>(value, lane);
}

// Combines the values of each aligned group of `lanes` lanes, a power of two. All of them get the result.
template <class T, class Combine>
SSD_DEVICE T warp_reduce(T value, Combine combine, int lanes = kWarp) {
  for (int step = lanes / 2; step > 0; step /= 2) value = combine(value, from_lane(value, lane_index() ^ step));
  return value;
}

template <class T>
struct WarpTotals {
  T of[kMaxThreads / kWarp];
};

template <class T>
SSD_DEVICE T block_sum(T value) {
  auto& totals = shared<WarpTotals<T>>();
  value = warp_reduce(value, Sum{});
  if (lane_index() == 0) totals.of[warp_index()] = value;
  __syncthreads();
  value = lane_index() < warp_count() ? totals.of[lane_index()] : T{};
  __syncthreads();
  return warp_reduce(value, Sum{});
}

SSD_DEVICE unsigned warp_running_sum(unsigned value) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += earlier;
  }
  return value;
}

struct Scan {
  unsigned before;  // the sum over threads of lower index
  unsigned total;
};

SSD_DEVICE Scan block_scan(unsigned value) {
  auto& totals = shared<WarpTotals<unsigned>>();
  const unsigned in_warp = warp_running_sum(value);
  if (lane_index() == kWarp - 1) totals.of[warp_index()] = in_warp;
  __syncthreads();
  const unsigned of_warp = lane_index() < warp_count() ? totals.of[lane_index()] : 0;
  __syncthreads();
  const unsigned running = warp_running_sum(of_warp);
  return {from_lane(running - of_warp, warp_index()) + in_warp - value, from_lane(running, kWarp - 1)};
}

template <class Tag>
struct Tally {
  unsigned count;
};

// Runs `produce(next_slot)`, in which any thread may call `next_slot()` for the numbers 0, 1, 2... in no set order.
// Returns how many were given out. What was written meanwhile is then visible to the whole block.
// Calls within one another need different tags.
template <class Tag = void, class Produce>
SSD_DEVICE unsigned block_append(Produce produce) {
  auto& tally = shared<Tally<Tag>>();
  if (thread_index() == 0) tally.count = 0;
  __syncthreads();
  produce([&] { return atomicAdd(&tally.count, 1u); });
  __syncthreads();
  const unsigned count = tally.count;
  __syncthreads();
  return count;
}

// Shorter ways to some reductions over a whole warp.
SSD_DEVICE float warp_reduce(float value, Sum) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

#if __CUDA_ARCH__ >= 800
SSD_DEVICE unsigned warp_reduce(unsigned value, Sum) { return __reduce_add_sync(kAllLanes, value); }
SSD_DEVICE int warp_reduce(int value, Least) { return __reduce_min_sync(kAllLanes, value); }
SSD_DEVICE int warp_reduce(int value, Greatest) { return __reduce_max_sync(kAllLanes, value); }

SSD_DEVICE uint64_t warp_reduce(uint64_t value, Greatest) {
  const unsigned own = value >> 32, high = __reduce_max_sync(kAllLanes, own);
  return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, own == high ? static_cast<unsigned>(value) : 0);
}
#endif

}  // namespace ssd::cuda
