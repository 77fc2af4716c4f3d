// The CUDA entry points, one for each member of `Kernels`.
#pragma once

#include "core/kernels.h"

namespace ssd::cuda {

void box_iou(const BoxIouArgs& args, Context& context);
void match(const MatchArgs& args, Context& context);
void box_coding(const BoxCodingArgs& args, Context& context);
void mine_hard_negatives(const MineArgs& args, Context& context);
void multibox_loss(const LossArgs& args, Context& context);
void multibox_loss_backward(const LossBackwardArgs& args, Context& context);
int64_t nms(const NmsArgs& args, Context& context);
void detect(const DetectArgs& args, Context& context);

}  // namespace ssd::cuda
