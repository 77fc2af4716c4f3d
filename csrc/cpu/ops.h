// The CPU kernels of one instruction set.
#pragma once

#include "core/kernels.h"

namespace ssd::SSD_ISA {

void box_iou(const BoxIouArgs&, Context&);
void match(const MatchArgs&, Context&);
void box_coding(const BoxCodingArgs&, Context&);
void mine_hard_negatives(const MineArgs&, Context&);
void multibox_loss(const LossArgs&, Context&);
void multibox_loss_backward(const LossBackwardArgs&, Context&);
int64_t nms(const NmsArgs&, Context&);
void detect(const DetectArgs&, Context&);

}  // namespace ssd::SSD_ISA
