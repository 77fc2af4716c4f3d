// The CPU kernels of one instruction set.
#pragma once

#include "core/kernels.h"

namespace ssd::SSD_ISA {

SSD_OPS(SSD_DECLARE_KERNEL)

}  // namespace ssd::SSD_ISA
