// Greedy NMS on boxes that are already in score order: the core of nms, batched_nms, multiclass_nms and detect.
#pragma once

#include <cstdint>

#include "core/box.h"

namespace ssd::SSD_ISA {

// Sets keep[i] to 1 or 0. `groups` numbers each box's group from 0, or is null if they are all one.
// `boxes` and `keep` must have a Buffer's slack.
template <class T>
void suppress(const Box<T>* boxes, const int32_t* groups, int32_t group_count, int32_t count, T threshold, int threads,
              uint8_t* keep);

}  // namespace ssd::SSD_ISA
