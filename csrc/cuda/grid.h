// Sizing a launch, and a thread's place in it. Grids and blocks have one dimension; block sizes are powers of two.
#pragma once

#include "core/portable.h"
#include "cuda/platform.h"

namespace ssd::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;

template <class T>
SSD_SHARED T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SSD_SHARED T greater(T a, T b) {
  return b > a ? b : a;
}

SSD_SHARED int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The first of least, 2 x least, 4 x least... that reaches `count`, but no more than `most`.
SSD_SHARED int doubled_to(int64_t count, int least, int most) {
  while (least < count && least < most) least *= 2;
  return least;
}

// float64 needs twice the registers, so its largest blocks have half the threads.
template <class Real>
constexpr int kWideBlock = kMaxThreads * sizeof(float) / sizeof(Real);

// Blocks of 128 threads to fit on a multiprocessor. Left to itself, the compiler spills registers to fit more.
template <class Real>
constexpr int kNarrowBlocks = kWideBlock<Real> / 128;

// The compiler hoists all that follows from a thread's place out of every loop. In a long kernel with many steps,
// that takes half of the registers. A file that defines SSD_LONG_KERNELS has it worked out where it is used.
SSD_DEVICE unsigned unhoisted(unsigned value) {
#ifdef SSD_LONG_KERNELS
  asm volatile("" : "+r"(value));
#endif
  return value;
}

SSD_DEVICE int thread_index() { return unhoisted(threadIdx.x); }
SSD_DEVICE int thread_count() { return unhoisted(blockDim.x); }
SSD_DEVICE int lane_index() { return unhoisted(threadIdx.x) % kWarp; }
SSD_DEVICE int warp_index() { return unhoisted(threadIdx.x) / kWarp; }
SSD_DEVICE int warp_count() { return unhoisted(blockDim.x) / kWarp; }
SSD_DEVICE int64_t grid_thread_index() { return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; }

}  // namespace ssd::cuda
