// A value and its index as one integer that is greater for the higher value, then for the lower index. No two keys
// are equal, so the order in which threads meet them never shows in a result. No key is 0, which stands for "none".
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/platform.h"

namespace ssd::cuda {

template <class Real>
using Key = std::conditional_t<sizeof(Real) == 4, uint64_t, __uint128_t>;

template <class Real>
using ValueBits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

constexpr int kIndexBits = 32;

template <class Real>
constexpr int kKeyBits = 8 * sizeof(Real) + kIndexBits;

template <class Real>
constexpr Key<Real> kTopKey = ~Key<Real>{0} >> (8 * sizeof(Key<Real>) - kKeyBits<Real>);

template <class Real>
constexpr ValueBits<Real> kSignBit = ValueBits<Real>{1} << (8 * sizeof(Real) - 1);

enum class NanRanks { lowest, highest };

template <class Real>
SSD_DEVICE Key<Real> make_key(Real value, unsigned index, NanRanks nan = NanRanks::lowest) {
  ValueBits<Real> bits;
  memcpy(&bits, &value, sizeof bits);
  bits = value < 0 ? ~bits : bits | kSignBit<Real>;  // -0 and 0 come out the same
  if (value != value) bits = nan == NanRanks::lowest ? 0 : ~ValueBits<Real>{0};
  return static_cast<Key<Real>>(bits) << kIndexBits | ~index;
}

template <class AnyKey>
SSD_DEVICE int index_of(AnyKey key) {
  return ~static_cast<unsigned>(key);
}

template <class Real>
SSD_DEVICE Real value_of(Key<Real> key) {
  auto bits = static_cast<ValueBits<Real>>(key >> kIndexBits);
  bits = bits & kSignBit<Real> ? bits ^ kSignBit<Real> : ~bits;
  Real value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace ssd::cuda
