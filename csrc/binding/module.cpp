// The module _ssd_ext, with one function for each row of ops/list.h. `_ssd_ext.NAME(arguments, **more)` finds a value
// by its name among the keywords, or else as an attribute of `arguments`. The ssd_ext package has checked them all.
#include <pybind11/pybind11.h>

#include "binding/call.h"

namespace ssd {
namespace {

template <class Args>
void run(Call& call, void (*Kernels::*kernel)(const Args&, Context&), const Args& args) {
  call.run(kernel, args);
}

// Gives the indices that the kernel wrote, which are at most as many as there are scores.
template <class Args>
py::object run(Call& call, int64_t (*Kernels::*kernel)(const Args&, Context&), Args args) {
  const int64_t most = args.scores.size[2];
  if (call.is_on_cpu()) {
    dlpack::IndexVector indices(most);
    args.out = indices.view();
    return indices.into_tensor(Runtime::instance->exchange, call.run(kernel, args));
  }
  const py::object indices = call.new_empty(most, "int64");
  args.out = call.view(indices);
  return indices.attr("resize_")(call.run(kernel, args));
}

}  // namespace
}  // namespace ssd

PYBIND11_MODULE(_ssd_ext, module) {
  namespace py = pybind11;
  module.attr("instruction_set") = ssd::Runtime::start().instruction_set.name;
  py::list names;
  for (const auto& set : ssd::usable_instruction_sets()) names.append(set.name);
  module.attr("instruction_sets") = names;
  module.attr("compiler") = SSD_COMPILER;
  module.attr("openmp") = static_cast<bool>(SSD_WITH_OPENMP);
#ifdef SSD_WITH_CUDA
  module.attr("cuda") = SSD_WITH_CUDA;
#else
  module.attr("cuda") = py::none();
#endif

#define SSD_BIND(name, kernel, Result)                                  \
  module.def(#name, [](py::handle arguments, const py::kwargs& more) {  \
    ssd::Call call(arguments, more);                                    \
    return ssd::run(call, &ssd::Kernels::name, ssd::read_##name(call)); \
  });
  SSD_OPS(SSD_BIND)
}
