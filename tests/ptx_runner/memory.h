// The memory that one block may touch.
#pragma once

#include <array>

#include "ptx_runner/kernel.h"

namespace ptx {

// for (int lane : LanesOf{mask})
struct LanesOf {
  Mask mask;
  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  bool operator!=(LanesOf other) const { return mask != other.mask; }
  void operator++() { mask &= mask - 1; }
  int operator*() const { return __builtin_ctz(mask); }
};

// A tensor, a scratch array or a variable.
struct Region {
  uint64_t address, bytes;
  char* host;
  uint64_t bytes_per_thread = 0;  // local memory: each thread has its own behind the same address

  bool holds(uint64_t start, uint64_t length) const {
    return start - address < bytes && start - address + length <= bytes;
  }
};

class Memory {
 public:
  // `given` is what all blocks share: global memory and the parameters.
  Memory(std::vector<Region> given, const Kernel& kernel, unsigned threads, size_t dynamic_shared_bytes);

  // Fills the block's own variables with junk.
  void spoil();

  // Throws if an address is misaligned, or lies in no region.
  std::array<char*, kWarp> locate(const Lanes& addresses, Mask lanes, unsigned bytes, unsigned first_thread);

  bool counts_sectors = false;
  uint64_t sectors = 0;  // the 32-byte pieces of global memory that each instruction touched, summed

 private:
  const Region& find(uint64_t address, unsigned bytes, unsigned thread) const;

  std::vector<Region> regions_;
  std::vector<std::vector<char>> own_;
};

}  // namespace ptx
