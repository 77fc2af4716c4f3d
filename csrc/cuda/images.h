// Ground-truth boxes as a kernel parameter. The row numbers of a ragged batch are in host memory, and go to the GPU
// by value, a group of images per launch: that needs no copy and no wait. A padded batch is always one group.
#pragma once

#include <algorithm>

#include "core/targets.h"
#include "cuda/grid.h"
#include "cuda/storage.h"

namespace ssd::cuda {

// Takes 1 KB of the 4 KB that a kernel's parameters may fill.
constexpr int kRaggedGroup = 128;

// One image's boxes.
struct Truth {
  const View& boxes;
  int64_t image;
  int64_t start;    // where they begin along the box axis of `boxes`, and of the labels
  int64_t ordinal;  // of the first, counting through the whole batch
  int count;

  template <class Real>
  SSD_DEVICE Box<Real> box(int index) const {
    return load_four<Real>(boxes, image, start + index);
  }
};

struct ImageGroup {
  View boxes;
  int64_t first, count;  // images
  bool ragged;
  int64_t starts[kRaggedGroup + 1];

  SSD_DEVICE Truth operator[](int64_t member) const {
    const int64_t image = first + member;
    if (!ragged) return {boxes, image, 0, image * boxes.size[1], static_cast<int>(boxes.size[1])};
    return {boxes, image, starts[member], starts[member], static_cast<int>(starts[member + 1] - starts[member])};
  }
};

template <class Launch>
void for_each_group(const Targets& targets, int64_t images, Launch launch) {
  ImageGroup group{targets.boxes, 0, images, targets.starts != nullptr, {}};
  for (; group.first < images; group.first += group.count) {
    if (group.ragged) {
      group.count = lesser<int64_t>(kRaggedGroup, images - group.first);
      std::copy_n(targets.starts + group.first, group.count + 1, group.starts);
    }
    launch(group);
  }
}

}  // namespace ssd::cuda
