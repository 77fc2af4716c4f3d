// What a call tells the runner, since no real device knows it: its stream, and the memory that its kernels may touch.
#pragma once

#include <cstddef>

#include "core/view.h"

namespace ptx {

// The only stream on which work is accepted.
void* stream();

// Memory stays admitted on this thread until the outermost visit ends.
struct Visit {
  Visit();
  Visit(const Visit&) = delete;
  ~Visit();
};

void admit(const ssd::View& tensor);
// Also fills it with junk.
void admit_scratch(void* memory, size_t bytes);

}  // namespace ptx
