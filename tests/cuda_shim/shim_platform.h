// Stands in for csrc/cuda/platform.h and for the parts of CUDA C++ that the kernels use.
#pragma once

#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/context.h"
#include "scheduler.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define SSD_DEVICE inline

namespace ssd::cuda {

inline constexpr const shim::Index &threadIdx = shim::thread_index, &blockIdx = shim::block_index,
                                   &blockDim = shim::block_size, &gridDim = shim::grid_size;

inline void __syncthreads(shim::Site site = {}) { shim::meet_block(false, site); }
inline int __syncthreads_count(bool vote, shim::Site site = {}) { return shim::meet_block(vote, site); }
inline int __syncthreads_or(bool vote, shim::Site site = {}) { return shim::meet_block(vote, site) != 0; }
inline void __syncwarp(unsigned mask = ~0u, shim::Site site = {}) { shim::meet_warp(mask, 0, site); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline unsigned __ballot_sync(unsigned mask, bool vote, shim::Site site = {}) {
  return shim::meet_warp(mask, vote, site).nonzero;
}
inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane, shim::Site site = {}) {
  return shim::meet_warp(mask, value, site).values[lane & 31];
}

// Other threads may run just before, so that what this one last read can be stale.
template <class T, class Update>
T atomically(T* address, Update update) {
  shim::maybe_yield();
  return std::exchange(*address, update(*address));
}
template <class T>
T atomicAdd(T* address, T value) {
  return atomically(address, [&](T old) { return old + value; });
}
template <class T>
T atomicMax(T* address, T value) {
  return atomically(address, [&](T old) { return old > value ? old : value; });
}
inline int atomicExch(int* address, int value) {
  return atomically(address, [&](int) { return value; });
}
inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                    unsigned long long value) {
  return atomically(address, [&](unsigned long long old) { return old == expected ? value : old; });
}

template <class To, class From>
To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif
inline float half_to_float(uint16_t bits) { return same_bits<NativeHalf>(bits); }
inline uint16_t float_to_half(float value) { return same_bits<uint16_t, NativeHalf>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class T>
T& shared() {
  static T* storage = nullptr;
  if (!storage) shim::register_shared(storage = new T, sizeof(T));
  return *storage;
}

class Gpu {
 public:
  explicit Gpu(Context&) {}

  // Each array is an allocation of its own, so that AddressSanitizer sees a kernel overrun it.
  template <class Arrays>
  void allocate(Arrays arrays) {
    arrays([&](auto*& pointer, int64_t count) {
      const size_t bytes = count * sizeof(*pointer);
      scratch_.emplace_back(new char[bytes]);
      shim::poison(scratch_.back().get(), bytes);
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(scratch_.back().get());
    });
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Parameters... parameters) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters take at most 4 KB");
    shim::run_grid(blocks, threads, [&] { kernel(parameters...); });
  }

  int read(const int* address) { return *address; }

 private:
  std::vector<std::unique_ptr<char[]>> scratch_;
};

}  // namespace ssd::cuda
