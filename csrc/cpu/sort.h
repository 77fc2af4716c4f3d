// Ordering by score. A key packs a score and an id into one integer that sorts best first, with ties to the lower id.
#pragma once

#include "cpu/simd.h"

namespace ssd::SSD_ISA {

__extension__ typedef __int128 WideKey;
template <class T>
using Key = std::conditional_t<sizeof(T) == 4, int64_t, WideKey>;

// Worse than every real key.
template <class T>
constexpr Key<T> kLastKey = Key<T>{std::numeric_limits<Int<T>>::max()} << 32;

// An integer that falls as the score rises. -0 and 0 get the same one. Not for NaN.
template <class T>
SSD_SHARED IntVec<T> rank_of(Vec<T> scores) {
  const auto bits = (IntVec<T>)(scores + T{0});
  return bits < 0 ? bits & std::numeric_limits<Int<T>>::max() : ~bits;
}

template <class T>
SSD_SHARED T score_of(Key<T> key) {
  const auto rank = static_cast<Int<T>>(key >> 32);
  return bit_cast<T>(rank < 0 ? ~rank : rank | std::numeric_limits<Int<T>>::min());
}

template <class K>
SSD_SHARED K key_of(int64_t rank, uint32_t id) {
  return K{rank} * (K{1} << 32) + id;
}

template <class K>
SSD_SHARED uint32_t id_of(K key) {
  return static_cast<uint32_t>(key);
}

// Appends the keys of the chosen lanes and returns their end. May write a key for every lane.
template <class K, class V>
SSD_SHARED K* append_keys(K* end, V ranks, V ids, Lanes lanes) {
  if constexpr (sizeof(Lane<V>) == 4) {
    const auto low = (Vec<int64_t>)shuffle<Zip<0>>(ids, ranks), high = (Vec<int64_t>)shuffle<Zip<1>>(ids, ranks);
    constexpr int kHalf = kLanes<int64_t>;
    if (SSD_VECTOR_BYTES < 64 && lanes == first_lanes<int32_t>(2 * kHalf)) {
      store(end, low), store(end + kHalf, high);
      return end + 2 * kHalf;
    }
    return append(append(end, low, lanes & first_lanes<int64_t>(kHalf)), high, lanes >> kHalf);
  } else {
    for_each_lane(lanes, [&](int lane) { *end++ = key_of<K>(ranks[lane], ids[lane]); });
    return end;
  }
}

// Sorts distinct keys.
void sort_keys(int64_t* keys, int64_t count);
void sort_keys(WideKey* keys, int64_t count);

// A key that about `wanted` of the keys, and at least one, are below. kLastKey if there are not many more than that.
template <class T>
Key<T> estimate_cut(const Key<T>* keys, int64_t count, int64_t wanted);

// Moves the keys below `cut` to `taken` and returns their number. The others close up. Both arrays need slack.
template <class T>
int64_t take_below(Key<T>* keys, int64_t count, Key<T> cut, Key<T>* taken);

}  // namespace ssd::SSD_ISA
