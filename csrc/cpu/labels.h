// Labels for the ops whose scores have no background column.
#pragma once

#include <stdexcept>
#include <string>

#include "core/portable.h"

namespace ssd::SSD_ISA {

inline int checked_column(int64_t label, int64_t columns, int64_t image, int64_t box) {
  using std::to_string;
  if (label >= 0 && label < columns) return label;
  throw std::invalid_argument("labels must be from 0 to " + to_string(columns - 1) +
                              " (there is no background column), got " + to_string(label) + " for box " +
                              to_string(box) + " of image " + to_string(image));
}

}  // namespace ssd::SSD_ISA
