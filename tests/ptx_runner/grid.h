// Runs one launch.
#pragma once

#include "ptx_runner/memory.h"

namespace ptx {

struct Launch {
  unsigned blocks[3], threads[3];
  size_t dynamic_shared_bytes;
  void** parameters;
  std::vector<Region> global_memory;
  // For counts that mean something, lanes stay together wherever they can. Otherwise the order is as unkind as it may
  // be.
  bool counting;

  uint64_t block_count() const { return uint64_t{blocks[0]} * blocks[1] * blocks[2]; }
  uint64_t thread_count() const { return uint64_t{threads[0]} * threads[1] * threads[2]; }
};

// Instructions are counted once for a warp, however many lanes take part.
struct Counts {
  uint64_t instructions = 0, sectors = 0;
  // Each of these is the greatest over the blocks.
  uint64_t block_instructions = 0, barriers = 0;
  uint64_t chain = 0;  // the busiest warp's instructions from one barrier to the next, summed
};

// Throws std::runtime_error at any fault.
Counts run_grid(Kernel& kernel, const Launch& launch);

}  // namespace ptx
