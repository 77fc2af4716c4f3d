// Reads torch tensors through DLPack's C exchange table. That is a stable ABI, so one build serves every torch version
// and needs none of its headers, and it costs a tenth of asking for pointer, sizes and strides in Python.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>

#include "core/view.h"

namespace ssd {

// The parts of DLPack's major version 1 that are used here.
namespace dlpack {

constexpr int32_t kCpu = 1, kCuda = 2;
enum TypeCode : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };

struct Tensor {
  void* data;
  int32_t device_type, device_index, ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct OwnedTensor {
  uint32_t major, minor;
  void* context;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  Tensor tensor;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[2];
  int (*adopt)(OwnedTensor* tensor, void** object);
  int (*describe)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

inline const Exchange& find_exchange(pybind11::handle tensor_class) {
  const auto capsule = tensor_class.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>();
  for (auto* table = capsule.get_pointer<const Exchange>(); table; table = table->older) {
    if (table->major == 1 && table->describe) return *table;
  }
  throw std::runtime_error("ssd_ext needs a torch that speaks DLPack 1.x");
}

inline Dtype dtype_of(const Tensor& tensor) {
  const int code = tensor.type_code, bits = tensor.type_bits;
  if (code == kFloat && bits == 32) return Dtype::float32;
  if (code == kInt && bits == 64) return Dtype::int64;
  if (code == kFloat && bits == 64) return Dtype::float64;
  if (code == kFloat && bits == 16) return Dtype::float16;
  if (code == kBfloat && bits == 16) return Dtype::bfloat16;
  if (code == kInt && bits == 32) return Dtype::int32;
  if (code == kBool) return Dtype::boolean;
  throw std::invalid_argument("unsupported tensor type: DLPack code " + std::to_string(code));
}

inline View view_of(const Tensor& tensor) {
  if (tensor.ndim > 3) throw std::invalid_argument("too many dimensions: " + std::to_string(tensor.ndim));
  View view{static_cast<char*>(tensor.data) + tensor.byte_offset, dtype_of(tensor), {1, 1, 1}, {0, 0, 0}};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    view.size[3 - tensor.ndim + axis] = tensor.shape[axis];
    view.stride[3 - tensor.ndim + axis] = tensor.strides[axis];
  }
  return view;
}

// A CPU vector of int64 whose length is known only once it is filled. Torch takes over its memory, which is twice as
// quick as having torch allocate the longest and then cut it.
class IndexVector {
 public:
  explicit IndexVector(int64_t capacity)
      : capacity_(capacity),
        block_(static_cast<Block*>(std::malloc(sizeof(Block) + capacity * sizeof(int64_t))), std::free) {
    if (!block_) throw std::bad_alloc();
  }

  View view() const { return {block_.get() + 1, Dtype::int64, {1, 1, capacity_}, {0, 0, 1}}; }

  pybind11::object into_tensor(const Exchange& exchange, int64_t length) {
    Block* block = block_.release();
    block->length = length, block->stride = 1;
    const Tensor tensor = {block + 1, kCpu, 0, 1, kInt, 64, 1, &block->length, &block->stride, 0};
    block->owned = {1, 0, nullptr, [](OwnedTensor* owned) { std::free(owned); }, 0, tensor};
    void* object;
    if (exchange.adopt(&block->owned, &object) != 0) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object));
  }

 private:
  struct alignas(16) Block {  // the indices follow
    OwnedTensor owned;
    int64_t length, stride;
  };

  int64_t capacity_;
  std::unique_ptr<Block, void (*)(void*)> block_;
};

}  // namespace dlpack
}  // namespace ssd
