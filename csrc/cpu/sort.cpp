// One pass spreads the keys over buckets by their leading distinct bits. Runs of small buckets are then finished by
// counting, in vectors, how many keys precede each one, which has no unpredictable branch. A large bucket recurses.
#include "cpu/sort.h"

#include <algorithm>

#include "cpu/memory.h"

namespace ssd::SSD_ISA {
namespace {

constexpr int kWindow = SSD_VECTOR_BYTES == 64 ? 32 : 16;

// Sorts up to kWindow keys into `target`. Reads kWindow keys of `source` regardless.
SSD_SHARED void sort_window(const int64_t* source, int count, int64_t* target) {
  constexpr int kVectors = kWindow / kLanes<int64_t>;
  Vec<int64_t> keys[kVectors], places[kVectors] = {};
  for (int vector = 0; vector < kVectors; ++vector) keys[vector] = load(source + vector * kLanes<int64_t>);
  for (int other = 0; other < count; ++other) {
    for (int vector = 0; vector < kVectors; ++vector) {
#ifdef __AVX512F__
      places[vector] = keys[vector] > source[other] ? places[vector] + 1 : places[vector];
#else
      places[vector] -= keys[vector] > source[other];
#endif
    }
  }
  int64_t place[kWindow];
  for (int vector = 0; vector < kVectors; ++vector) store(place + vector * kLanes<int64_t>, places[vector]);
  for (int key = 0; key < count; ++key) target[place[key]] = source[key];
}

void sort_by_buckets(int64_t* keys, int64_t* spare, int64_t count) {
  int64_t least = keys[0], most = keys[0];
  for (int64_t i = 0; i < count; ++i) least = min(least, keys[i]), most = max(most, keys[i]);
  const auto bit_width = [](uint64_t value) { return 64 - __builtin_clzll(value); };
  // About a bucket for two keys, until that many write positions no longer fit the cache.
  const int bucket_bits = count <= (1 << 17) ? min(bit_width(count) - 1, 14) : 11;
  const auto above_least = [least](int64_t key) { return static_cast<uint64_t>(key) - static_cast<uint64_t>(least); };
  const int shift = max(bit_width(above_least(most)) - bucket_bits, 0);
  const auto bucket_of = [&](int64_t key) { return above_least(key) >> shift; };

  const int64_t buckets = bucket_of(most) + 1;
  StackBuffer<uint32_t> positions;
  uint32_t* starts = positions.zeros(buckets + 1);
  for (int64_t i = 0; i < count; ++i) ++starts[bucket_of(keys[i])];
  for (int64_t bucket = 0, total = 0; bucket <= buckets; ++bucket) starts[bucket] = total += starts[bucket];
  for (int64_t i = 0; i < count; ++i) spare[--starts[bucket_of(keys[i])]] = keys[i];

  int64_t begin = 0;
  while (count - begin > kWindow) {
    const int64_t bucket = bucket_of(spare[begin + kWindow]);
    if (starts[bucket] > begin) {
      // The window's last, cut bucket is sorted again by the next window.
      sort_window(spare + begin, kWindow, keys + begin);
      begin = starts[bucket];
    } else {
      const int64_t size = starts[bucket + 1] - begin;
      std::memcpy(keys + begin, spare + begin, size * sizeof(int64_t));
      sort_by_buckets(keys + begin, spare + begin, size);
      begin += size;
    }
  }
  sort_window(spare + begin, count - begin, keys + begin);
}

}  // namespace

void sort_keys(int64_t* keys, int64_t count) {
  static_assert(Buffer<int64_t>::kSlack >= kWindow);
  if (count > kWindow) {
    sort_by_buckets(keys, StackBuffer<int64_t>(count), count);
  } else if (count > 1) {
    int64_t copy[kWindow] = {};
    std::copy_n(keys, count, copy);
    sort_window(copy, count, keys);
  }
}

void sort_keys(WideKey* keys, int64_t count) { std::sort(keys, keys + count); }

template <class T>
Key<T> estimate_cut(const Key<T>* keys, int64_t count, int64_t wanted) {
  constexpr int64_t kSamplesBelow = 16;  // the estimate is then good to a quarter
  const int64_t stride = max<int64_t>(wanted / kSamplesBelow, 1), samples = count / stride;
  if (2 * samples <= 3 * kSamplesBelow) return kLastKey<T>;
  Buffer<Key<T>> sample(samples);
  for (int64_t i = 0; i < samples; ++i) {
    const uint64_t jitter = static_cast<uint32_t>(i * 0x9e3779b9u);  // priors repeat with short periods
    sample[i] = keys[i * stride + static_cast<int64_t>(jitter * stride >> 32)];
  }
  sort_keys(sample, samples);
  return sample[kSamplesBelow];
}

template <class T>
int64_t take_below(Key<T>* keys, int64_t count, Key<T> cut, Key<T>* taken) {
  Key<T>*below = taken, *rest = keys;
  int64_t i = 0;
  if constexpr (sizeof(T) == 4 && SSD_VECTOR_BYTES == 64) {
    for (; i + kLanes<int64_t> <= count; i += kLanes<int64_t>) {
      const Vec<int64_t> vector = load(keys + i);
      const Lanes lanes = lanes_of(vector < cut);
      below = append(below, vector, lanes);
      rest = append(rest, vector, lanes ^ first_lanes<int64_t>(kLanes<int64_t>));
    }
  }
  for (; i < count; ++i) {
    const Key<T> key = keys[i];
    *below = *rest = key;
    below += key < cut, rest += key >= cut;
  }
  return below - taken;
}

template int64_t estimate_cut<float>(const int64_t*, int64_t, int64_t);
template WideKey estimate_cut<double>(const WideKey*, int64_t, int64_t);
template int64_t take_below<float>(int64_t*, int64_t, int64_t, int64_t*);
template int64_t take_below<double>(WideKey*, int64_t, WideKey, WideKey*);

}  // namespace ssd::SSD_ISA
