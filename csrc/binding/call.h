// One call from Python: reads its arguments, finds their device's kernels, and runs one without the GIL.
#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <forward_list>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "binding/instruction_sets.h"
#include "binding/tensor_exchange.h"
#include "core/arguments.h"
#ifdef SSD_WITH_PTX_RUNNER
#include "ptx_runner/device.h"
#endif

namespace ssd {

namespace py = pybind11;

// What the module looks up once. It is never destroyed, since Python may be gone by then.
struct Runtime {
  py::module_ torch = py::module_::import("torch");
  py::object tensor_class = torch.attr("Tensor"), get_num_threads = torch.attr("get_num_threads");
  const DLPackExchangeAPI& exchange = dlpack::find_exchange(tensor_class);
  InstructionSet instruction_set = chosen_instruction_set();
  bool forked = false;
  std::unordered_map<const char*, PyObject*> names;

  PyObject* interned(const char* literal) {
    PyObject*& name = names[literal];
    if (!name && !(name = PyUnicode_InternFromString(literal))) throw py::error_already_set();
    return name;
  }

  static inline Runtime* instance = nullptr;

  static const Runtime& start() {
    instance = new Runtime;
    // OpenMP's workers do not survive a fork, and a child that waited for them would hang.
    pthread_atfork(nullptr, nullptr, [] { instance->forked = true; });
    return *instance;
  }
};

class Call final : public Arguments, public Context {
 public:
  Call(py::handle arguments, py::handle keywords) : arguments_(arguments), keywords_(keywords) {}

  bool has(const char* name) override { return !find(name).is_none(); }
  double number(const char* name) override { return find(name).cast<double>(); }
  int64_t integer(const char* name) override { return find(name).cast<int64_t>(); }
  bool flag(const char* name) override { return find(name).cast<bool>(); }

  std::array<double, 2> pair(const char* name) override {
    const py::sequence values = find(name);
    return {values[0].cast<double>(), values[1].cast<double>()};
  }

  int choice(const char* name, std::initializer_list<const char*> words) override {
    const py::object value = find(name);
    const auto place = std::find(words.begin(), words.end(), value.cast<std::string_view>());
    if (place == words.end()) throw py::value_error(py::str("{} cannot be {!r}").format(name, value));
    return place - words.begin();
  }

  View tensor(const char* name) override {
    const py::object value = find(name);
    return value.is_none() ? View{} : view(value);
  }

  View indices(const char* name) override {
    const py::object value = find(name);
    if (value.is_none()) return {};
    const DLTensor given = describe(value);
    if (dlpack::is_contiguous_int64(given)) return view_of(given);
    return view(temporaries_.emplace_back(value.attr("long")().attr("contiguous")()));
  }

  Targets targets(const char* boxes, const char* counts) override {
    const View rows = tensor(boxes);
    if (!has(counts)) return {rows, nullptr};
    std::vector<int64_t>& starts = starts_.emplace_front(1, 0);
    for (py::handle count : find(counts)) {
      const auto size = count.cast<int64_t>();
      if (size < 0 || size > rows.size[1] - starts.back()) throw py::value_error("counts do not fit the boxes");
      starts.push_back(starts.back() + size);
    }
    return {rows, starts.data()};
  }

  View view(py::handle tensor) { return view_of(describe(tensor)); }

  template <class Result, class Args>
  Result run(Result (*Kernels::*kernel)(const Args&, Context&), const Args& args) {
    const Kernels& kernels = prepare_device();
    py::gil_scoped_release unlocked;
    return (kernels.*kernel)(args, *this);
  }

#ifdef SSD_WITH_PTX_RUNNER
  bool is_on_cpu() const { return device_type_ == kDLCPU && runtime_.instruction_set.name != "ptx"; }
#else
  bool is_on_cpu() const { return device_type_ == kDLCPU; }
#endif

  py::object new_empty(int64_t count, const char* dtype) const {
    return first_.attr("new_empty")(count, py::arg("dtype") = runtime_.torch.attr(dtype));
  }

  void* scratch(size_t bytes) override {
    py::gil_scoped_acquire locked;
    const py::object& memory = temporaries_.emplace_back(new_empty(bytes, "uint8"));
    return PyLong_AsVoidPtr(memory.attr("data_ptr")().ptr());
  }

 private:
  py::object find(const char* name) const {
    PyObject* key = Runtime::instance->interned(name);
    if (PyObject* value = PyDict_GetItemWithError(keywords_.ptr(), key))
      return py::reinterpret_borrow<py::object>(value);
    return py::getattr(arguments_, key);
  }

  static View view_of(const DLTensor& tensor) {
#ifdef SSD_WITH_PTX_RUNNER
    ptx::admit(dlpack::view_of(tensor));
#endif
    return dlpack::view_of(tensor);
  }

  DLTensor describe(py::handle tensor) {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(runtime_.tensor_class.ptr()))) {
      throw py::type_error("expected a tensor");
    }
    DLTensor described;
    if (runtime_.exchange.dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) throw py::error_already_set();
    const auto [type, index] = described.device;
    if (!first_) {
      first_ = tensor, device_type_ = type, device = index;
    } else if (type != device_type_ || (type != kDLCPU && index != device)) {
      throw py::value_error(py::str("tensors are on {} and {}").format(first_.attr("device"), tensor.attr("device")));
    }
    return described;
  }

  const Kernels& prepare_device() {
    if (is_on_cpu()) {
      threads = runtime_.forked ? 1 : runtime_.get_num_threads().cast<int>();
      return *runtime_.instruction_set.kernels;
    }
#ifdef SSD_WITH_PTX_RUNNER
    stream = ptx::stream();
    if (device_type_ == kDLCPU) return cuda::kernels;
#elif defined(SSD_WITH_CUDA)
    if (device_type_ == kDLCUDA) {
      if (runtime_.exchange.current_work_stream(device_type_, device, &stream) != 0) throw py::error_already_set();
      return cuda::kernels;
    }
#endif
    throw py::value_error(py::str("this build of ssd_ext has no kernels for {}").format(first_.attr("device")));
  }

  const Runtime& runtime_ = *Runtime::instance;
  py::handle arguments_, keywords_, first_;
  DLDeviceType device_type_ = kDLCPU;
  std::forward_list<std::vector<int64_t>> starts_;
  std::vector<py::object> temporaries_;
#ifdef SSD_WITH_PTX_RUNNER
  ptx::Visit visit_;
#endif
};

}  // namespace ssd
