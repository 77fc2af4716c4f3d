// Reading and writing tensors of any floating type. `Real`, float or double, is the type to compute in. The stored
// type is a branch that all threads take alike, not a template parameter, which keeps the build short.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/box.h"
#include "core/view.h"
#include "cuda/platform.h"

namespace ssd::cuda {

// One of CUDA's 16-bit types, converting through float alone. On its own it also converts to every integer, which
// makes its conversion to double ambiguous.
template <class Native>
struct Narrow {
  Native value;
  Narrow() = default;
  SSD_DEVICE explicit Narrow(float wide) : value(wide) {}
  SSD_DEVICE operator float() const { return value; }
};

using Half = Narrow<__half>;
using BFloat16 = Narrow<__nv_bfloat16>;

// Aligned so that it moves in one instruction.
template <class T>
struct alignas(sizeof(T) < 4 ? 8 : 16) Quad {
  T a, b, c, d;
};

// Calls `use` with the view's data as a pointer to the type that it is stored in.
template <class Real, class Use>
SSD_DEVICE void with_elements(const View& view, Use use) {
  if (view.dtype == Dtype::float32) {
    use(view.as<float>());
  } else if (view.dtype == Dtype::bfloat16) {
    use(view.as<BFloat16>());
  } else if (std::is_same_v<Real, float> || view.dtype == Dtype::float16) {
    use(view.as<Half>());
  } else if constexpr (std::is_same_v<Real, double>) {
    use(view.as<double>());
  }
}

template <class Real>
SSD_DEVICE Real load(const View& view, int64_t i, int64_t j, int64_t k) {
  Real value;
  with_elements<Real>(view, [&](auto* data) { value = data[view.offset(i, j, k)]; });
  return value;
}

template <class Real>
SSD_DEVICE void store(const View& view, int64_t i, int64_t j, int64_t k, Real value) {
  with_elements<Real>(view,
                      [&](auto* data) { data[view.offset(i, j, k)] = std::remove_pointer_t<decltype(data)>(value); });
}

// Row (i, j) of a view with four columns, as a Box or as Offsets.
template <class Real, template <class> class Shape = Box>
SSD_DEVICE Shape<Real> load_four(const View& view, int64_t i, int64_t j) {
  Shape<Real> result;
  with_elements<Real>(view, [&](auto* data) {
    using Stored = Quad<std::remove_pointer_t<decltype(data)>>;
    const auto* row = data + view.offset(i, j, 0);
    const int64_t step = view.stride[2];
    const bool packed = step == 1 && reinterpret_cast<uintptr_t>(row) % alignof(Stored) == 0;
    const Stored four =
        packed ? *reinterpret_cast<const Stored*>(row) : Stored{row[0], row[step], row[2 * step], row[3 * step]};
    result = {four.a, four.b, four.c, four.d};
  });
  return result;
}

// Writes a Box or Offsets to an output, which is contiguous and aligned. `row` counts through the whole batch.
template <class Real, template <class> class Shape>
SSD_DEVICE void store_four(const View& view, int64_t row, const Shape<Real>& value) {
  with_elements<Real>(view, [&](auto* data) {
    using T = std::remove_pointer_t<decltype(data)>;
    [[maybe_unused]] const auto [a, b, c, d] = value;  // nvcc 12 overlooks their use
    reinterpret_cast<Quad<T>*>(data)[row] = {T(a), T(b), T(c), T(d)};
  });
}

template <class Real>
Variances<Real> rounded(const Variances<double>& variances) {
  return {static_cast<Real>(variances.centre), static_cast<Real>(variances.size)};
}

}  // namespace ssd::cuda
