// Values as they are stored. float16 and bfloat16 convert in integer arithmetic where the instruction set has no other
// way.
#pragma once

#include "core/view.h"
#include "cpu/simd.h"

namespace ssd::SSD_ISA {

template <class Word>
using FloatLike = std::conditional_t<sizeof(Word) == 4, float, Vec<float>>;

// Each storage type widens the low 16 bits of a word, or of each word of a vector, to the bits of a float, and narrows
// them again: to nearest, ties to even.
struct Bfloat16 {
  uint16_t bits;

  template <class Word>
  static SSD_SHARED Word widen(Word word) {
    return word << 16;
  }

  template <class Word>
  static SSD_SHARED Word narrow(Word word) {
    const auto value = bit_cast<FloatLike<Word>>(word);
    return value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  uint16_t bits;

  template <class Word>
  static SSD_SHARED Word widen(Word word) {
    const Word magnitude = word & 0x7fff, normal = (magnitude << 13) + kRebias;
    const Word subnormal = bit_cast<Word>(bit_cast<FloatLike<Word>>(normal + (1 << 23)) - 0x1p-14f);
    return (word & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias);
  }

  template <class Word>
  static SSD_SHARED Word narrow(Word word) {
    const Word magnitude = word & 0x7fffffff, normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const auto size = bit_cast<FloatLike<Word>>(magnitude);
    const Word subnormal = bit_cast<Word>(size + 0.5f) - bit_cast<uint32_t>(0.5f);  // the sum rounds it
    const Word beyond = size != size ? Word{} + 0x7e00 : 0x7c00;
    return (word >> 16 & 0x8000) | (size < 0x1p-14f ? subnormal : size < 65536.f ? normal : beyond);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

template <class T, class Stored>
SSD_SHARED T from_stored(Stored value) {
  if constexpr (sizeof(Stored) == 2) {
    return bit_cast<float>(Stored::widen(uint32_t{value.bits}));
  } else {
    return static_cast<T>(value);
  }
}

template <class Stored, class T>
SSD_SHARED Stored to_stored(T value) {
  if constexpr (sizeof(Stored) == 2) {
    return {static_cast<uint16_t>(Stored::narrow(bit_cast<uint32_t>(static_cast<float>(value))))};
  } else {
    return static_cast<Stored>(value);
  }
}

// Calls use(pointer), typed as the values are stored.
template <class Use>
SSD_SHARED auto with_elements(Dtype dtype, void* data, Use&& use) {
  if (dtype == Dtype::float32) return use(static_cast<float*>(data));
  if (dtype == Dtype::bfloat16) return use(static_cast<Bfloat16*>(data));
  if (dtype == Dtype::float16) return use(static_cast<Float16*>(data));
  return use(static_cast<double*>(data));
}

using HalfVec = VectorOf<uint16_t, SSD_VECTOR_BYTES / 2>::type;

template <class T, class Stored>
SSD_SHARED Vec<T> load_vector(const Stored* source) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load(source);
  } else if constexpr (sizeof(T) == 4 && sizeof(Stored) == 2) {
    const auto halves = load_as<HalfVec>(source);
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<Stored, Float16>) return _mm512_cvtph_ps((__m256i)halves);
    return (Vec<float>)Stored::widen((Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)halves));
#else
#if defined(__AVX2__) && defined(__F16C__)
    if constexpr (std::is_same_v<Stored, Float16>) return _mm256_cvtph_ps((__m128i)halves);
#endif
    return (Vec<float>)Stored::widen(__builtin_convertvector(halves, Vec<uint32_t>));
#endif
  } else {
    Vec<T> vector;
    for (int lane = 0; lane < kLanes<T>; ++lane) vector[lane] = from_stored<T>(source[lane]);
    return vector;
  }
}

template <class Stored, class V>
SSD_SHARED void store_vector(Stored* target, V vector) {
  if constexpr (sizeof(Lane<V>) == 4 && sizeof(Stored) == 2) {
#if defined(__AVX512F__) || (defined(__AVX2__) && defined(__F16C__))
    if constexpr (std::is_same_v<Stored, Float16>) return store(target, SSD_X86(cvtps_ph)(vector, 0));
#endif
    store(target, __builtin_convertvector(Stored::narrow((Vec<uint32_t>)vector), HalfVec));
  } else if constexpr (std::is_same_v<Lane<V>, Stored>) {
    store(target, vector);
  } else {
    for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) target[lane] = to_stored<Stored>(vector[lane]);
  }
}

}  // namespace ssd::SSD_ISA
