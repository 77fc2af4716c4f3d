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

// Whether boxes are stored as they usually are, so that each is one load with no tests.
inline bool is_packed(const View& boxes) {
  return boxes.dtype == Dtype::float32 && boxes.stride[2] == 1 && boxes.stride[1] == 4 && boxes.stride[0] % 4 == 0 &&
         reinterpret_cast<uintptr_t>(boxes.data) % sizeof(Quad<float>) == 0;
}

template <class Real>
SSD_DEVICE Box<Real> load_box(const View& boxes, bool packed, int64_t image, int64_t row) {
  if (!packed) return load_four<Real>(boxes, image, row);
  const Quad<float> box = reinterpret_cast<const Quad<float>*>(boxes.as<float>() + image * boxes.stride[0])[row];
  return {box.a, box.b, box.c, box.d};
}

// One image's boxes.
struct Truth {
  const View& boxes;
  bool packed;
  int64_t image;
  int64_t start;    // where they begin along the box axis of `boxes`, and of the labels
  int64_t ordinal;  // of the first, counting through the whole batch
  int count;

  template <class Real>
  SSD_DEVICE Box<Real> box(int index) const {
    return load_box<Real>(boxes, packed, image, start + index);
  }
};

struct ImageGroup {
  View boxes;
  int64_t first, count;  // images
  bool ragged, packed;
  int64_t starts[kRaggedGroup + 1];

  ImageGroup(const Targets& targets, int64_t first, int64_t count)
      : boxes(targets.boxes), first(first), count(count), ragged(targets.starts), packed(is_packed(boxes)), starts() {
    if (ragged) std::copy_n(targets.starts + first, count + 1, starts);
  }

  int64_t most_boxes() const {
    int64_t most = ragged ? 0 : boxes.size[1];
    for (int member = 0; ragged && member < count; ++member) most = greater(most, starts[member + 1] - starts[member]);
    return most;
  }

  SSD_DEVICE Truth operator[](int64_t member) const {
    const int64_t image = first + member;
    if (!ragged) return {boxes, packed, image, 0, image * boxes.size[1], static_cast<int>(boxes.size[1])};
    return {boxes,          packed,         image,
            starts[member], starts[member], static_cast<int>(starts[member + 1] - starts[member])};
  }
};

// Calls `launch(group)`, or with two kinds of box `launch(group, other_group)`, until all images are done.
template <class Launch>
void for_each_group(const Targets& targets, const Targets& others, int64_t images, Launch launch) {
  const int64_t step = targets.starts || others.starts ? kRaggedGroup : images;
  for (int64_t first = 0; first < images; first += step) {
    const int64_t count = lesser(step, images - first);
    launch(ImageGroup(targets, first, count), ImageGroup(others, first, count));
  }
}

template <class Launch>
void for_each_group(const Targets& targets, int64_t images, Launch launch) {
  for_each_group(targets, {}, images, [&](const ImageGroup& group, const ImageGroup&) { launch(group); });
}

}  // namespace ssd::cuda
