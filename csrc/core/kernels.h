// One table of kernels for each CPU instruction set, and one for CUDA.
//
// Python has checked shapes, types, devices and options. Any size may be 0. Floating inputs have any floating type
// and any strides unless their comment says otherwise. Outputs arrive uninitialised.
#pragma once

#include <utility>

#include "core/context.h"
#include "ops/list.h"

#define SSD_ARGS_OF(name) decltype(read_##name(std::declval<Arguments&>()))
#define SSD_DECLARE_KERNEL(name, kernel, Result) Result kernel(const SSD_ARGS_OF(name) &, Context&);
#define SSD_KERNEL_FIELD(name, kernel, Result) Result (*name)(const SSD_ARGS_OF(name) &, Context&);
#define SSD_KERNEL_ENTRY(name, kernel, Result) kernel,

namespace ssd {

struct Kernels {
  SSD_OPS(SSD_KERNEL_FIELD)
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace cuda {
extern const Kernels kernels;
}

}  // namespace ssd
