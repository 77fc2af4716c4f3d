// Merge sort of distinct keys, greatest first. A block sorts a run in shared memory. Runs are then merged kWays at
// a time: each key finds its own place by binary search, so threads need not work together.
#pragma once

#include "cuda/grid.h"

namespace ssd::cuda {

template <class AnyKey>
constexpr int kRun = 16384 / sizeof(AnyKey);

constexpr int kWays = 8;

template <class AnyKey>
struct Run {
  AnyKey keys[kRun<AnyKey>];
};

// Bitonic sort of `key_at(0)` to `key_at(count - 1)`, at most kRun of them. Ends in `put(place, key)` for each.
template <class AnyKey, class KeyAt, class Put>
SSD_DEVICE void block_sort(int count, KeyAt key_at, Put put) {
  AnyKey* keys = shared<Run<AnyKey>>().keys;
  const int padded = doubled_to(count, 1, kRun<AnyKey>);
  for (int i = thread_index(); i < padded; i += thread_count()) keys[i] = i < count ? key_at(i) : 0;
  __syncthreads();
  for (int size = 2; size <= padded; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      for (int pair = thread_index(); pair < padded / 2; pair += thread_count()) {
        const int i = 2 * pair - (pair & (stride - 1));
        const AnyKey first = keys[i], second = keys[i + stride];
        if ((first < second) == ((i & size) == 0)) keys[i] = second, keys[i + stride] = first;
      }
      // Up to a stride of 32, a warp's pairs stay within the same 64 keys.
      const int next_stride = stride > 1 ? stride / 2 : size;
      if (greater(stride, next_stride) > kWarp) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
  for (int i = thread_index(); i < count; i += thread_count()) put(i, keys[i]);
  __syncthreads();
}

// Where `keys[i]` goes when sorted runs of length `run`, a power of two, become runs kWays times as long.
template <class AnyKey>
SSD_DEVICE int merged_place(const AnyKey* keys, int count, int run, int i) {
  const AnyKey key = keys[i];
  const int first = i & -(run * kWays), end = lesser(count, first + run * kWays);
  int place = first;
  for (int start = first; start < end; start += run) {
    int low = start, high = lesser(end, start + run);
    while (low < high) {
      const int middle = (low + high) / 2;
      if (keys[middle] > key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - start;
  }
  return place;
}

// One block sorts any number of keys. Returns whichever of the two arrays ends up with the result.
template <class AnyKey>
SSD_DEVICE AnyKey* block_merge_sort(AnyKey* keys, AnyKey* spare, int count) {
  for (int first = 0; first < count; first += kRun<AnyKey>) {
    block_sort<AnyKey>(
        lesser(kRun<AnyKey>, count - first), [&](int i) { return keys[first + i]; },
        [&](int i, AnyKey key) { keys[first + i] = key; });
  }
  for (int run = kRun<AnyKey>; run < count; run *= kWays) {
    for (int i = thread_index(); i < count; i += thread_count()) spare[merged_place(keys, count, run, i)] = keys[i];
    __syncthreads();
    AnyKey* merged = spare;
    spare = keys, keys = merged;
  }
  return keys;
}

}  // namespace ssd::cuda
