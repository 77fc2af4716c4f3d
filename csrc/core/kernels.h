// One table of kernels for each CPU instruction set, and one for CUDA.
//
// Python has checked shapes, types, devices and options. Any size may be 0. Floating inputs have any floating type
// and any strides unless their comment says otherwise. Outputs arrive uninitialised.
#pragma once

#include "core/context.h"
#include "ops/box_coding.h"
#include "ops/box_iou.h"
#include "ops/detect.h"
#include "ops/match.h"
#include "ops/mine_hard_negatives.h"
#include "ops/multibox_loss.h"
#include "ops/nms.h"

namespace ssd {

struct Kernels {
  void (*box_iou)(const BoxIouArgs&, Context&);
  void (*match)(const MatchArgs&, Context&);
  void (*box_coding)(const BoxCodingArgs&, Context&);
  void (*mine_hard_negatives)(const MineArgs&, Context&);
  void (*multibox_loss)(const LossArgs&, Context&);
  void (*multibox_loss_backward)(const LossBackwardArgs&, Context&);
  int64_t (*nms)(const NmsArgs&, Context&);
  void (*detect)(const DetectArgs&, Context&);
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
