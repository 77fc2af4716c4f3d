// Runs a grid on the CPU: one block at a time, each thread a fiber, all in a seeded random order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace shim {

struct Index {
  unsigned x;
};
inline Index thread_index, block_index, block_size, grid_size;

// Where in the source a thread waits. Threads that meet must do so at the same place.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

struct WarpExchange {
  unsigned values[32];
  unsigned nonzero;  // a bit for each lane
};

// Throws std::runtime_error if the launch is invalid, or if threads miss a barrier or a warp operation.
void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel);

// For the running thread:
const WarpExchange& meet_warp(unsigned mask, unsigned value, Site site);
int meet_block(bool vote, Site site);  // returns the number of votes
void maybe_yield();

// Fills memory with a pattern that changes from one call to the next, as uninitialised memory might.
void poison(void* memory, size_t bytes);
// Has the memory poisoned now and before every block.
void register_shared(void* memory, size_t bytes);

}  // namespace shim
