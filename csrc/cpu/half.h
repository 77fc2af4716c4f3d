// float16 and bfloat16 to and from float, in integer arithmetic that any compiler and instruction set has.
#pragma once

#include "cpu/simd.h"

namespace ssd::SSD_ISA {

// Each storage type widens the low 16 bits of a word, or of each word of a vector, to the bits of a float.
struct Bfloat16 {
  uint16_t bits;

  template <class Word>
  static SSD_SHARED Word widen(Word word) {
    return word << 16;
  }

  // To nearest, ties to even.
  static SSD_SHARED Bfloat16 round(float value) {
    const auto word = bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>(value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }
};

struct Float16 {
  uint16_t bits;

  template <class Word>
  static SSD_SHARED Word widen(Word word) {
    using Float = std::conditional_t<sizeof(Word) == 4, float, Vec<float>>;
    const Word magnitude = word & 0x7fff, normal = (magnitude << 13) + kRebias;
    const Word subnormal = bit_cast<Word>(bit_cast<Float>(normal + (1 << 23)) - 0x1p-14f);
    return (word & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias);
  }

  static SSD_SHARED Float16 round(float value) {
    const uint32_t word = bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    const float size = bit_cast<float>(magnitude);
    uint32_t half = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    if (size < 0x1p-14f) half = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);  // the sum rounds it
    if (!(size < 65536.f)) half = size != size ? 0x7e00 : 0x7c00;
    return {static_cast<uint16_t>((word >> 16 & 0x8000) | half)};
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
    return Stored::round(static_cast<float>(value));
  } else {
    return static_cast<Stored>(value);
  }
}

}  // namespace ssd::SSD_ISA
