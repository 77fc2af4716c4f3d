// Vectors as wide as the instruction set that this file is compiled for, on GCC and Clang's vector extensions.
// Intrinsics appear only where the extensions have no word for an instruction.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "core/portable.h"

#if defined(__AVX512F__)
#define SSD_VECTOR_BYTES 64
#define SSD_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define SSD_VECTOR_BYTES 32
#define SSD_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define SSD_VECTOR_BYTES 16
#define SSD_X86(name) _mm_##name
#else
#define SSD_VECTOR_BYTES 16
#endif

namespace ssd::SSD_ISA {

template <class T, int kBytes = SSD_VECTOR_BYTES>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class T>
using Vec = typename VectorOf<T>::type;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class T>
constexpr int kLanes = SSD_VECTOR_BYTES / sizeof(T);
// The integer as wide as T, so that their vectors pair lane for lane.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using IntVec = Vec<Int<T>>;
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// A set of lanes, one bit each.
using Lanes = uint32_t;

template <class T>
SSD_SHARED Lanes first_lanes(int64_t count) {
  return (Lanes{1} << (count < kLanes<T> ? count : kLanes<T>)) - 1;
}

// Calls visit(lane) in rising order.
template <class Visit>
SSD_SHARED void for_each_lane(Lanes lanes, Visit&& visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

SSD_SHARED int64_t divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

template <class To, class From>
SSD_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
SSD_SHARED V load_as(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class T>
SSD_SHARED Vec<T> load(const T* source) {
  return load_as<Vec<T>>(source);
}

// Loads `count` lanes, or all if there are fewer. The rest are 0.
template <class T>
SSD_SHARED Vec<T> load_first(const T* source, int64_t count) {
  if (count >= kLanes<T>) return load(source);
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(first_lanes<T>(count), source);
#endif
  Vec<T> vector = {};
  std::memcpy(&vector, source, count * sizeof(T));
  return vector;
}

template <class V>
SSD_SHARED void store(void* target, V vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Stores `count` lanes, or all if there are fewer.
template <class V>
SSD_SHARED void store_first(void* target, V vector, int64_t count) {
  if (count * sizeof(Lane<V>) >= sizeof vector) return store(target, vector);
  const V copy = vector;  // or the usual path would go through the stack too
  std::memcpy(target, &copy, count * sizeof(Lane<V>));
}

template <class T>
SSD_SHARED Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T, size_t... kLane>
SSD_SHARED Vec<T> lane_numbers(std::index_sequence<kLane...>) {
  return Vec<T>{static_cast<T>(kLane)...};
}

// 0, 1, 2, ...
template <class T>
SSD_SHARED Vec<T> lane_numbers() {
  return lane_numbers<T>(std::make_index_sequence<kLanes<T>>{});
}

// The lanes in which a comparison held.
template <class Mask>
SSD_SHARED Lanes lanes_of(Mask mask) {
  constexpr bool kNarrow = sizeof(Lane<Mask>) == 4;
#if defined(__AVX512F__)
  return kNarrow ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif defined(SSD_X86)
  return kNarrow ? SSD_X86(movemask_ps)((Vec<float>)mask) : SSD_X86(movemask_pd)((Vec<double>)mask);
#else
  Lanes lanes = 0;
  for (int lane = 0; lane < (kNarrow ? 4 : 2); ++lane) lanes |= mask[lane] & (1 << lane);
  return lanes;
#endif
}

// The lanes in which a[i] <= b[i] for every i.
template <int kCount, class V>
SSD_SHARED Lanes all_at_most(const V* a, const V* b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float>>) {
    __mmask16 halves[2] = {0xffff, 0xffff};
    for (int i = 0; i < kCount; ++i) halves[i % 2] = _mm512_mask_cmp_ps_mask(halves[i % 2], a[i], b[i], _CMP_LE_OQ);
    return halves[0] & halves[1];
  }
#endif
  auto mask = a[0] <= b[0];
  for (int i = 1; i < kCount; ++i) mask &= a[i] <= b[i];
  return lanes_of(mask);
}

// The reverse of lanes_of, for use in `mask ? a : b`.
template <class T>
SSD_SHARED auto mask_of(Lanes lanes) {
  return (splat<Int<T>>(lanes) & (splat<Int<T>>(1) << lane_numbers<Int<T>>())) != 0;
}

// Both return b in a lane where either is NaN.
template <class V>
SSD_SHARED V min(V a, V b) {
#ifdef SSD_X86
  if constexpr (std::is_same_v<V, Vec<float>>) return SSD_X86(min_ps)(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
SSD_SHARED V max(V a, V b) {
#ifdef SSD_X86
  if constexpr (std::is_same_v<V, Vec<float>>) return SSD_X86(max_ps)(a, b);
#endif
  return a > b ? a : b;
}

template <class Pattern, class V, size_t... kLane>
SSD_SHARED V shuffle(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, IntVec<Lane<V>>{Pattern::source(kLane, sizeof...(kLane))...});
#endif
}

// Lane i of the result is lane Pattern::source(i, lanes) of a and b laid end to end.
template <class Pattern, class V>
SSD_SHARED V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kLanes<Lane<V>>>{});
}

// The even (0) or odd (1) lanes.
template <int kParity>
struct Unzip {
  static constexpr int source(int lane, int) { return 2 * lane + kParity; }
};

// a and b in turn, from their first (0) or second (1) halves.
template <int kHalf>
struct Zip {
  static constexpr int source(int lane, int lanes) { return lane % 2 * lanes + kHalf * lanes / 2 + lane / 2; }
};

template <int kDistance>
struct Swap {
  static constexpr int source(int lane, int) { return lane ^ kDistance; }
};

template <int kDistance, class V, class Combine>
SSD_SHARED Lane<V> reduce(V vector, Combine combine) {
  if constexpr (kDistance == 0) {
    return vector[0];
  } else {
    return reduce<kDistance / 2>(combine(vector, shuffle<Swap<kDistance>>(vector, vector)), combine);
  }
}

template <class V>
SSD_SHARED Lane<V> reduce_min(V vector) {
  return reduce<kLanes<Lane<V>> / 2>(vector, [](V a, V b) { return min(a, b); });
}

template <class V>
SSD_SHARED Lane<V> reduce_max(V vector) {
  return reduce<kLanes<Lane<V>> / 2>(vector, [](V a, V b) { return max(a, b); });
}

template <class V>
SSD_SHARED Lane<V> reduce_sum(V vector) {
  return reduce<kLanes<Lane<V>> / 2>(vector, [](V a, V b) { return a + b; });
}

// Writes the chosen lanes one after another and returns their end. May write a whole vector.
template <class T, class V>
SSD_SHARED T* append(T* end, V vector, Lanes lanes) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == sizeof(Lane<V>)) {
    store(end, sizeof(T) == 4 ? _mm512_maskz_compress_epi32(lanes, (__m512i)vector)
                              : _mm512_maskz_compress_epi64(lanes, (__m512i)vector));
    return end + __builtin_popcount(lanes);
  }
#endif
  for_each_lane(lanes, [&](int lane) { *end++ = static_cast<T>(vector[lane]); });
  return end;
}

}  // namespace ssd::SSD_ISA
