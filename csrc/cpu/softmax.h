// Softmax down the columns of a tile.
#pragma once

#include "cpu/matrix.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {

// Replaces each logit with exp(logit - top), and returns their sum. Memory would idle meanwhile, so it fetches `next`.
template <class V>
SSD_SHARED V exponentiate(V* tile, int64_t columns, V top, Lookahead next) {
  V sum = {};
  int64_t column = 0;
  for (; column + 4 <= columns; column += 4) {  // four at once, to fill the gaps in the polynomial's chain
    V powers[4];
    for (int i = 0; i < 4; ++i) next.fetch(column + i), powers[i] = softmax_exp(tile[column + i] - top);
    for (int i = 0; i < 4; ++i) tile[column + i] = powers[i];
    sum += (powers[0] + powers[1]) + (powers[2] + powers[3]);
  }
  for (; column < columns; ++column) next.fetch(column), sum += tile[column] = softmax_exp(tile[column] - top);
  return sum;
}

template <class V>
SSD_SHARED void softmax(V* tile, int64_t columns) {
  const V sum = exponentiate(tile, columns, largest(tile, 0, columns), Lookahead::nowhere(tile));
  for (int64_t column = 0; column < columns; ++column) tile[column] /= sum;
}

}  // namespace ssd::SSD_ISA
