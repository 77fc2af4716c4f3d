// Merge sort of distinct keys, greatest first. Each key finds its own place, by a binary search of the runs that are
// merged with its own. The cost does not depend on the keys.
#pragma once

#include "cuda/grid.h"

namespace ssd::cuda {

// Where a block sorts one key for each thread.
template <class AnyKey>
struct SortSpace {
  AnyKey keys[2][kMaxThreads];
};

// How many of the `length` keys of a sorted run in shared memory are greater than this one. The length is a power of
// two. The search steps through 32-bit addresses, which halves its instructions.
template <class AnyKey>
SSD_DEVICE int count_greater_in_shared(const AnyKey* keys, int length, AnyKey key) {
  const auto is_greater = [&](unsigned at) { return *static_cast<const AnyKey*>(__cvta_shared_to_generic(at)) > key; };
  const unsigned start = __cvta_generic_to_shared(keys);
  unsigned at = start;
#pragma unroll
  for (int step = length / 2; step > 0; step /= 2) {
    if (is_greater(at + (step - 1) * unsigned{sizeof key})) at += step * sizeof key;
  }
  return (at - start) / unsigned{sizeof key} + is_greater(at);
}

// Gives the place of this thread's key among those of the first `count` threads.
template <class AnyKey>
SSD_DEVICE int block_rank(AnyKey key, int count, SortSpace<AnyKey>& space) {
  const int thread = thread_index();
  const bool present = thread < count;
  if (!present) space.keys[0][thread] = space.keys[1][thread] = 0;
  int rank = 0;  // in its run
#pragma unroll
  for (int level = 0; 1 << level < kMaxThreads; ++level) {
    const int run = 1 << level, start = thread & -run;
    if (run >= count) break;
    AnyKey* keys = space.keys[level % 2];
    if (present) keys[start + rank] = key;
    if (run < kWarp) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    if (present) rank += count_greater_in_shared(keys + (start ^ run), run, key);
  }
  return rank;
}

// How many of a sorted run's keys are greater than this one.
template <class AnyKey>
SSD_DEVICE int count_greater(const AnyKey* keys, int length, AnyKey key) {
  if (length <= 0) return 0;
  int low = 0;
  for (int half; (half = length >> 1); length -= half) {
    if (keys[low + half] > key) low += half;
  }
  return low + (keys[low] > key);
}

// One block sorts any number of keys. Returns whichever of the two arrays ends up with the result.
template <class AnyKey>
SSD_DEVICE AnyKey* block_merge_sort(AnyKey* keys, AnyKey* spare, int count, SortSpace<AnyKey>& space) {
  constexpr int kWays = 4;
  for (int first = 0; first < count; first += thread_count()) {
    const int i = first + thread_index();
    const AnyKey key = i < count ? keys[i] : 0;
    const int rank = block_rank(key, lesser(thread_count(), count - first), space);
    if (i < count) keys[first + rank] = key;
    __syncthreads();
  }
  for (int run = thread_count(); run < count; run *= kWays) {
    for (int i = thread_index(); i < count; i += thread_count()) {
      const AnyKey key = keys[i];
      const int first = i & -(run * kWays), own = i & -run;
      int place = first + i - own;
      for (int start = first; start < lesser(count, first + run * kWays); start += run) {
        if (start != own) place += count_greater(keys + start, lesser(run, count - start), key);
      }
      spare[place] = key;
    }
    __syncthreads();
    AnyKey* merged = spare;
    spare = keys, keys = merged;
  }
  return keys;
}

template <class AnyKey>
SSD_DEVICE AnyKey* block_merge_sort(AnyKey* keys, AnyKey* spare, int count) {
  return block_merge_sort(keys, spare, count, shared<SortSpace<AnyKey>>());
}

}  // namespace ssd::cuda
