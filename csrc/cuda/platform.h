// Everything that needs the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "core/context.h"
#ifdef SSD_WITH_PTX_RUNNER
#include "ptx_runner/device.h"
#endif

#define SSD_DEVICE __device__ __forceinline__

namespace ssd::cuda {

// The block's one T in shared memory, uninitialised.
template <class T>
SSD_DEVICE T& shared() {
  __shared__ T storage;
  return storage;
}

// One op's use of the GPU. Its tensors' device is current for as long as this lives.
class Gpu {
 public:
  explicit Gpu(Context& context) : context_(context), stream_(static_cast<cudaStream_t>(context.stream)) {
    check(cudaGetDevice(&previous_device_));
    if (previous_device_ != context.device) check(cudaSetDevice(context.device));
  }
  Gpu(const Gpu&) = delete;
  ~Gpu() {
    if (previous_device_ != context_.device) cudaSetDevice(previous_device_);
  }

  // `arrays(take)` calls `take(pointer, count)` for each scratch array. It runs twice: to measure, then to place.
  template <class Arrays>
  void allocate(Arrays arrays) {
    constexpr uintptr_t kAlignment = 64;
    uintptr_t start = 0, used = 0;
    const auto take = [&](auto*& pointer, int64_t count) {
      const size_t bytes = count * sizeof(*pointer);
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)> >(start + used);
      if (bytes > 0) used += (bytes / kAlignment + 1) * kAlignment;  // with a gap, so that tests notice an overrun
#ifdef SSD_WITH_PTX_RUNNER
      if (start != 0) ptx::admit_scratch((void*)pointer, bytes);
#endif
    };
    arrays(take);
    if (used > 0) start = reinterpret_cast<uintptr_t>(context_.scratch(std::exchange(used, 0)));
    arrays(take);
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, Parameters... parameters) {
    if (blocks == 0) return;
    if (blocks > INT_MAX) check(cudaErrorInvalidConfiguration);
    void* addresses[] = {&parameters...};
    check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)), dim3(threads),
                           addresses, 0, stream_));
  }

  // Waits for the stream.
  int read(const int* address) {
    int value;
    check(cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    return value;
  }

 private:
  static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::string message = std::string("CUDA error in ssd_ext: ") + cudaGetErrorString(status);
    if (status == cudaErrorInsufficientDriver || status == cudaErrorNoKernelImageForDevice ||
        status == cudaErrorUnsupportedPtxVersion) {
      message += ". It was built with " SSD_WITH_CUDA
                 ". Reinstall it with CUDA_HOME set to a toolkit that your driver supports, and CUDAARCHS=native";
    }
    throw std::runtime_error(message);
  }

  Context& context_;
  cudaStream_t stream_;
  int previous_device_ = 0;
};

}  // namespace ssd::cuda
