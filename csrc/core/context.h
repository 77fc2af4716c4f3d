// Where and how one call runs.
#pragma once

#include <cstddef>

namespace ssd {

class Context {
 public:
  int threads = 1;         // CPU: how many may be used
  int device = 0;          // CUDA: the tensors' device, which need not be the current one
  void* stream = nullptr;  // CUDA: that device's current stream

  // Uninitialised memory on the tensors' device from torch's allocator, aligned to 64 bytes. It stays valid for all
  // work that this call puts on the stream. Costs microseconds, so ask once.
  virtual void* scratch(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

}  // namespace ssd
