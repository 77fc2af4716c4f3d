#include "cuda/ops.h"

namespace ssd::cuda {

const Kernels kernels = {SSD_OPS(SSD_KERNEL_ENTRY)};

}  // namespace ssd::cuda
