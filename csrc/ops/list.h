// The list of ops. The kernels' declarations, their tables and the functions of _ssd_ext all follow from it.
#pragma once

#include "ops/box_coding.h"
#include "ops/box_iou.h"
#include "ops/detect.h"
#include "ops/focal_loss.h"
#include "ops/match.h"
#include "ops/match_aligned.h"
#include "ops/mine_hard_negatives.h"
#include "ops/multibox_loss.h"
#include "ops/nms.h"

// OP(name, kernel, Result): `_ssd_ext.name` calls `Result kernel(read_name(arguments), context)`. A kernel whose
// Result is int64_t writes indices to `args.out`, which the binding provides, and returns how many there are.
#define SSD_OPS(OP)                                        \
  OP(batched_nms, nms, int64_t)                            \
  OP(box_iou, box_iou, void)                               \
  OP(decode, box_coding, void)                             \
  OP(decode_backward, box_coding, void)                    \
  OP(detect, detect, void)                                 \
  OP(encode, box_coding, void)                             \
  OP(encode_backward, box_coding, void)                    \
  OP(focal_loss, focal_loss, void)                         \
  OP(focal_loss_backward, focal_loss_backward, void)       \
  OP(match, match, void)                                   \
  OP(match_aligned, match_aligned, void)                   \
  OP(mine_hard_negatives, mine_hard_negatives, void)       \
  OP(multibox_loss, multibox_loss, void)                   \
  OP(multibox_loss_backward, multibox_loss_backward, void) \
  OP(multiclass_nms, detect, void)                         \
  OP(nms, nms, int64_t)
