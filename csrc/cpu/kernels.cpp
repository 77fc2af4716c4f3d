#include "cpu/ops.h"

namespace ssd::SSD_ISA {

const Kernels kernels = {SSD_OPS(SSD_KERNEL_ENTRY)};

}  // namespace ssd::SSD_ISA
