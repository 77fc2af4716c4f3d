// Reads torch tensors through DLPack's C exchange table. That is a stable ABI, so one build serves every torch version
// and needs none of its headers, and it costs a tenth of asking for pointer, sizes and strides in Python.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>

#include "core/view.h"

// CMakeLists.txt finds DLPack's header.
#include SSD_DLPACK_HEADER

namespace ssd::dlpack {

inline const DLPackExchangeAPI& find_exchange(pybind11::handle tensor_class) {
  const auto capsule = tensor_class.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>();
  for (auto* header = capsule.get_pointer<const DLPackExchangeAPIHeader>(); header; header = header->prev_api) {
    const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
    if (header->version.major == DLPACK_MAJOR_VERSION && table->dltensor_from_py_object_no_sync) return *table;
  }
  throw std::runtime_error("ssd_ext needs a torch that speaks DLPack " + std::to_string(DLPACK_MAJOR_VERSION));
}

inline bool is_contiguous_int64(const DLTensor& tensor) {
  int64_t step = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; step *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != step) return false;
  }
  return tensor.dtype.code == kDLInt && tensor.dtype.bits == 64;
}

inline Dtype dtype_of(const DLTensor& tensor) {
  const int code = tensor.dtype.code, bits = tensor.dtype.bits;
  if (code == kDLFloat && bits == 32) return Dtype::float32;
  if (code == kDLInt && bits == 64) return Dtype::int64;
  if (code == kDLFloat && bits == 64) return Dtype::float64;
  if (code == kDLFloat && bits == 16) return Dtype::float16;
  if (code == kDLBfloat && bits == 16) return Dtype::bfloat16;
  if (code == kDLInt && bits == 32) return Dtype::int32;
  if (code == kDLBool) return Dtype::boolean;
  throw std::invalid_argument("unsupported tensor type: DLPack code " + std::to_string(code));
}

inline View view_of(const DLTensor& tensor) {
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

  pybind11::object into_tensor(const DLPackExchangeAPI& exchange, int64_t length) {
    Block* block = block_.release();
    block->length = length, block->stride = 1;
    const DLTensor tensor = {block + 1, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &block->length, &block->stride, 0};
    block->owned = {
        {DLPACK_MAJOR_VERSION, 0}, nullptr, [](DLManagedTensorVersioned* owned) { std::free(owned); }, 0, tensor};
    void* object;
    if (exchange.managed_tensor_to_py_object_no_sync(&block->owned, &object) != 0) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object));
  }

 private:
  struct alignas(16) Block {  // the indices follow
    DLManagedTensorVersioned owned;
    int64_t length, stride;
  };

  int64_t capacity_;
  std::unique_ptr<Block, void (*)(void*)> block_;
};

}  // namespace ssd::dlpack
