// Softmax down the columns of a tile.
#pragma once

#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {

// Ignores NaN, and is -infinity over no columns.
template <class V>
SSD_SHARED V largest(const V* tile, int64_t begin, int64_t end) {
  V even = splat(-kInfinity<Lane<V>>), odd = even;
  for (; begin + 1 < end; begin += 2) even = max(tile[begin], even), odd = max(tile[begin + 1], odd);
  return max(begin < end ? max(tile[begin], even) : even, odd);
}

// Replaces each logit with exp(logit - top), and returns their sum.
template <class V>
SSD_SHARED V exponentiate(V* tile, int64_t columns, V top) {
  V sum = {};
  for (int64_t column = 0; column < columns; ++column) sum += tile[column] = exp(tile[column] - top);
  return sum;
}

template <class V>
SSD_SHARED void softmax(V* tile, int64_t columns) {
  const V sum = exponentiate(tile, columns, largest(tile, 0, columns));
  for (int64_t column = 0; column < columns; ++column) tile[column] /= sum;
}

}  // namespace ssd::SSD_ISA
