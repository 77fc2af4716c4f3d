#include "scheduler.h"

#include <atomic>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fiber.h"

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024 + 320;  // the odd part spreads the stacks over the cache's sets

enum class State { ready, at_warp, at_barrier, done };

struct Thread {
  Fiber fiber;
  State state;
  Site site;
  unsigned mask, value;
};

Thread threads[kMaxThreads];
WarpExchange exchanges[kMaxThreads / kWarp];
int barrier_votes;
Fiber scheduler;
const std::function<void()>* running_kernel;
std::vector<std::pair<void*, size_t>> shared_memory;

unsigned random_below(uint64_t limit) {
  static const char* seed = std::getenv("SSD_EXT_SHIM_SEED");
  static uint64_t state = seed ? std::strtoull(seed, nullptr, 10) : 0;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 32) * limit >> 32;
}

void suspend(State state, Site site = {}, unsigned value = 0) {
  Thread& thread = threads[thread_index.x];
  thread.state = state, thread.site = site, thread.value = value;
  switch_fiber(&thread.fiber, &scheduler);
}

void thread_main() {
  (*running_kernel)();
  suspend(State::done);
}

std::string describe(const Thread& thread) {
  return "thread " + std::to_string(&thread - threads) +
         (thread.state == State::done
              ? " has returned"
              : std::string(" waits at ") + thread.site.file + ":" + std::to_string(thread.site.line));
}

void require_together(const Thread& a, const Thread& b) {
  if (a.state != b.state || a.site.line != b.site.line || a.site.file != b.site.file) {
    throw std::runtime_error("divergence: " + describe(a) + ", but " + describe(b));
  }
}

// Runs each lane until it has to wait. Returns whether the warp can go on without the rest of the block.
bool step_warp(unsigned warp) {
  Thread* lanes = threads + warp * kWarp;
  const unsigned first = random_below(kWarp), stride = random_below(kWarp) | 1;
  bool yielded = false;
  for (unsigned i = 0; i < kWarp; ++i) {
    const unsigned lane = (first + i * stride) % kWarp;
    if (lanes[lane].state != State::ready) continue;
    thread_index.x = warp * kWarp + lane;
    switch_fiber(&scheduler, &lanes[lane].fiber);
    yielded |= lanes[lane].state == State::ready;
  }
  if (yielded) return true;
  for (unsigned lane = 1; lane < kWarp; ++lane) require_together(lanes[0], lanes[lane]);
  if (lanes[0].state != State::at_warp) return false;

  WarpExchange& exchange = exchanges[warp];
  exchange.nonzero = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (lanes[lane].mask != UINT_MAX) throw std::runtime_error("partial warp mask: " + describe(lanes[lane]));
    exchange.values[lane] = lanes[lane].value;
    exchange.nonzero |= unsigned{lanes[lane].value != 0} << lane;
    lanes[lane].state = State::ready;
  }
  return true;
}

// Runs every warp to the next barrier: either each in one go, so that it gets far ahead, or all interleaved.
void run_to_barrier() {
  unsigned warps[kMaxThreads / kWarp], left = block_size.x / kWarp;
  std::iota(warps, warps + left, 0);
  const bool interleaved = random_below(2);
  while (left > 0) {
    unsigned& warp = warps[random_below(left)];
    bool unblocked;
    do unblocked = step_warp(warp);
    while (unblocked && !interleaved);
    if (!unblocked) warp = warps[--left];
  }
}

void run_block() {
  static const std::unique_ptr<char[]> stacks(new char[kMaxThreads * kStackBytes]);
  for (const auto& [memory, bytes] : shared_memory) poison(memory, bytes);
  for (unsigned i = 0; i < block_size.x; ++i) {
    threads[i].fiber = new_fiber(stacks.get() + (i + 1) * kStackBytes, thread_main);
    threads[i].state = State::ready;
  }
  for (;;) {
    run_to_barrier();
    for (unsigned i = kWarp; i < block_size.x; i += kWarp) require_together(threads[0], threads[i]);
    if (threads[0].state == State::done) return;
    barrier_votes = 0;
    for (unsigned i = 0; i < block_size.x; ++i) barrier_votes += threads[i].value, threads[i].state = State::ready;
  }
}

}  // namespace

void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  if (blocks < 0 || blocks > INT_MAX || threads <= 0 || threads > int{kMaxThreads} || threads % kWarp != 0) {
    throw std::runtime_error("invalid launch: " + std::to_string(blocks) + " x " + std::to_string(threads));
  }
  grid_size.x = blocks, block_size.x = threads, running_kernel = &kernel;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t left = blocks; left > 0; --left) {
    block_index.x = std::exchange(order[random_below(left)], order[left - 1]);
    run_block();
  }
}

const WarpExchange& meet_warp(unsigned mask, unsigned value, Site site) {
  threads[thread_index.x].mask = mask;
  suspend(State::at_warp, site, value);
  return exchanges[thread_index.x / kWarp];
}

int meet_block(bool vote, Site site) {
  suspend(State::at_barrier, site, vote);
  return barrier_votes;
}

void maybe_yield() {
  if (random_below(4) == 0) suspend(State::ready);
}

void poison(void* memory, size_t bytes) {
  // NaN or -1; zero; a huge float or integer; a negative one.
  static constexpr unsigned char kPatterns[] = {0xff, 0x00, 0x7e, 0xc5, 0xff, 0x7e, 0x01};
  static std::atomic<unsigned> calls = 0;
  std::memset(memory, kPatterns[calls++ % sizeof kPatterns], bytes);
}

void register_shared(void* memory, size_t bytes) {
  poison(memory, bytes);
  shared_memory.emplace_back(memory, bytes);
}

}  // namespace shim
