#include "cuda/ops.h"

namespace ssd::cuda {

const Kernels kernels = {box_iou, match, box_coding, mine_hard_negatives, multibox_loss, multibox_loss_backward,
                         nms,     detect};

}  // namespace ssd::cuda
