#include "cpu/ops.h"

namespace ssd::SSD_ISA {

const Kernels kernels = {box_iou, match, box_coding, mine_hard_negatives, multibox_loss, multibox_loss_backward,
                         nms,     detect};

}  // namespace ssd::SSD_ISA
