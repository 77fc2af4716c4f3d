// A tensor as the kernels see it: a pointer, a type, and sizes and strides.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace ssd {

enum class Dtype : int32_t { float16, bfloat16, float32, float64, boolean, int32, int64 };

SSD_SHARED int element_size(Dtype dtype) {
  if (dtype == Dtype::float32 || dtype == Dtype::int32) return 4;
  if (dtype == Dtype::float64 || dtype == Dtype::int64) return 8;
  return dtype == Dtype::boolean ? 1 : 2;
}

// Always three dimensions. Missing ones are added in front with size 1 and stride 0, so [P, 4] priors broadcast over
// a batch. Strides count elements and may be 0. An empty view's pointer may be null.
struct View {
  void* data;
  Dtype dtype;
  int64_t size[3];
  int64_t stride[3];

  SSD_SHARED int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * stride[0] + j * stride[1] + k * stride[2];
  }
  template <class T>
  SSD_SHARED T* as() const {
    return static_cast<T*>(data);
  }
  template <class T>
  SSD_SHARED T& at(int64_t i, int64_t j, int64_t k) const {
    return as<T>()[offset(i, j, k)];
  }
};

// An op computes in double if any floating input is float64, and in float otherwise.
template <class... Views>
bool any_float64(const Views&... views) {
  return ((views.dtype == Dtype::float64) || ...);
}

}  // namespace ssd
