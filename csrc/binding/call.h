// One call from Python: reads its tensors, finds their device's kernels, and runs one without the GIL.
#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <vector>

#include "binding/instruction_sets.h"
#include "binding/tensor_exchange.h"

namespace ssd {

namespace py = pybind11;

// What the module looks up once. It is never destroyed, since Python may be gone by then.
struct Runtime {
  py::module_ torch = py::module_::import("torch");
  py::object tensor_class = torch.attr("Tensor"), get_num_threads = torch.attr("get_num_threads");
  const dlpack::Exchange& exchange = dlpack::find_exchange(tensor_class);
  InstructionSet instruction_set = chosen_instruction_set();
  bool forked = false;

  static inline Runtime* instance = nullptr;

  static const Runtime& start() {
    instance = new Runtime;
    // OpenMP's workers do not survive a fork, and a child that waited for them would hang.
    pthread_atfork(nullptr, nullptr, [] { instance->forked = true; });
    return *instance;
  }
};

class Call final : public Context {
 public:
  View view(py::handle tensor) {
    dlpack::Tensor described;
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(runtime_.tensor_class.ptr()))) {
      throw py::type_error("expected a tensor");
    }
    if (runtime_.exchange.describe(tensor.ptr(), &described) != 0) throw py::error_already_set();
    if (!first_) {
      first_ = tensor, device_type_ = described.device_type, device = described.device_index;
    } else if (described.device_type != device_type_ ||
               (device_type_ != dlpack::kCpu && described.device_index != device)) {
      throw py::value_error(py::str("tensors are on {} and {}").format(first_.attr("device"), tensor.attr("device")));
    }
    return dlpack::view_of(described);
  }

  View view_or_null(py::handle tensor) { return tensor.is_none() ? View{} : view(tensor); }

  // `counts` is None for padded boxes, else each image's number of rows.
  Targets targets(py::handle boxes, py::handle counts) {
    const View rows = view(boxes);
    if (counts.is_none()) return {rows, nullptr};
    starts_.assign(1, 0);
    for (py::handle count : counts) {
      const auto size = count.cast<int64_t>();
      if (size < 0 || size > rows.size[1] - starts_.back()) throw py::value_error("counts do not fit the boxes");
      starts_.push_back(starts_.back() + size);
    }
    return {rows, starts_.data()};
  }

  template <class Result, class Args>
  Result run(Result (*Kernels::*kernel)(const Args&, Context&), const Args& args) {
    const Kernels& kernels = prepare_device();
    py::gil_scoped_release unlocked;
    return (kernels.*kernel)(args, *this);
  }

  bool is_on_cpu() const { return device_type_ == dlpack::kCpu; }

  py::object new_empty(int64_t count, const char* dtype) const {
    return first_.attr("new_empty")(count, py::arg("dtype") = runtime_.torch.attr(dtype));
  }

  void* scratch(size_t bytes) override {
    py::gil_scoped_acquire locked;
    py::object memory = new_empty(bytes, "uint8");
    scratch_.push_back(memory);
    return PyLong_AsVoidPtr(memory.attr("data_ptr")().ptr());
  }

 private:
  const Kernels& prepare_device() {
    if (is_on_cpu()) {
      threads = runtime_.forked ? 1 : runtime_.get_num_threads().cast<int>();
      return *runtime_.instruction_set.kernels;
    }
#ifdef SSD_WITH_CUDA
    if (device_type_ == dlpack::kCuda) {
      if (runtime_.exchange.current_stream(device_type_, device, &stream) != 0) throw py::error_already_set();
      return cuda::kernels;
    }
#endif
    throw py::value_error(py::str("this build of ssd_ext has no kernels for {}").format(first_.attr("device")));
  }

  const Runtime& runtime_ = *Runtime::instance;
  py::handle first_;
  int32_t device_type_ = 0;
  std::vector<int64_t> starts_;
  std::vector<py::object> scratch_;
};

}  // namespace ssd
