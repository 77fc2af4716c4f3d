// The CUDA entry points, one for each member of `Kernels`.
#pragma once

#include "core/kernels.h"

namespace ssd::cuda {

SSD_OPS(SSD_DECLARE_KERNEL)

}  // namespace ssd::cuda
