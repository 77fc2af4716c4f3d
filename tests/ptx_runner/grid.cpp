#include "ptx_runner/grid.h"

#include <algorithm>
#include <list>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "ptx_runner/warp.h"

namespace ptx {
namespace {

constexpr unsigned kResidentBlocks = 3;
constexpr uint64_t kEndless = 1 << 28;  // instructions of one warp between two barriers

// Kept from one launch to the next, which saves page faults and leaves junk in the registers.
Lanes* register_file(unsigned slot, size_t count) {
  static std::pair<std::unique_ptr<Lanes[]>, size_t> files[kResidentBlocks];
  auto& [file, size] = files[slot];
  if (size < count) file.reset(new Lanes[size = count]);
  return file.get();
}

// A place on the GPU in which one block after another runs.
class Block {
 public:
  Block(Kernel& kernel, const Launch& launch, const std::vector<Region>& given, unsigned slot, Counts& counts)
      : kernel_(kernel),
        launch_(launch),
        counts_(counts),
        memory_(given, kernel, launch.thread_count(), launch.dynamic_shared_bytes) {
    memory_.counts_sectors = launch.counting;
    const size_t warps = (launch.thread_count() + kWarp - 1) / kWarp;
    Lanes* registers = register_file(slot, warps * kernel.register_count);
    for (size_t i = 0; i < warps; ++i) warps_.emplace_back(kernel, memory_, registers + i * kernel.register_count);
  }

  void start(unsigned index) {
    const auto &threads = launch_.threads, &blocks = launch_.blocks;
    Coordinates place = {0,
                         {threads[0], threads[1], threads[2]},
                         {index % blocks[0], index / blocks[0] % blocks[1], index / blocks[0] / blocks[1]},
                         {blocks[0], blocks[1], blocks[2]}};
    index_ = index, own_ = {};
    memory_.spoil();
    for (Warp& warp : warps_) {
      const bool loose = !launch_.counting && random_below(4) == 0;
      warp.start(place, std::min<unsigned>(kWarp, launch_.thread_count() - place.thread), loose);
      place.thread += kWarp;
    }
    wake_all();
  }

  // Gives one warp a turn. Returns false once the block has finished.
  bool step() try {
    Warp*& warp = running_[random_below(running_.size())];
    if (warp->issued > kEndless)
      throw std::runtime_error("thread " + std::to_string(warp->first_thread()) + " never ends");
    if (warp->run(turn_length_)) return true;
    warp = running_.back();
    running_.pop_back();
    return !running_.empty() || meet();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(kernel_.name + ", block " + std::to_string(index_) + ": " + error.what());
  }

 private:
  // Until the next barrier, either each warp gets far ahead of the next, or all take short turns.
  void wake_all() {
    for (Warp& warp : warps_) running_.push_back(&warp);
    turn_length_ = !launch_.counting && random_below(4) == 0 ? 1 : 1000;
  }

  // No warp can go on: either all threads have exited, or all must be at one barrier. Returns true at a barrier.
  bool meet() {
    const auto waiter = std::find_if(warps_.begin(), warps_.end(), [](Warp& warp) { return !warp.waiting().empty(); });
    const bool at_barrier = waiter != warps_.end();
    if (at_barrier) pass_barrier(*waiter);
    uint64_t longest = 0;
    for (Warp& warp : warps_) {
      own_.instructions += warp.issued;
      longest = std::max(longest, std::exchange(warp.issued, 0));
    }
    own_.chain += longest;
    if (!at_barrier) add_counts();
    return at_barrier;
  }

  void pass_barrier(const Warp& waiter) {
    const Path barrier = waiter.waiting()[0];
    const auto diverge = [&](const Warp& warp, Mask lanes, const std::string& state) {
      const auto thread = [](const Warp& of, Mask in) {
        return "thread " + std::to_string(of.first_thread() + __builtin_ctz(in));
      };
      throw std::runtime_error("divergence: " + thread(waiter, barrier.lanes) + " waits at " +
                               kernel_.where(barrier.at) + ", but " + thread(warp, lanes) + state);
    };
    unsigned ayes = 0;
    for (const Warp& warp : warps_) {
      for (const Path& path : warp.waiting()) {
        if (path.at != barrier.at) diverge(warp, path.lanes, " waits at " + kernel_.where(path.at));
        ayes += __builtin_popcount(warp.votes(kernel_.code[path.at].party) & path.lanes);
      }
      if (warp.exited()) diverge(warp, warp.exited(), " has returned");
    }
    for (Warp& warp : warps_) {
      warp.poll = {ayes, static_cast<unsigned>(launch_.thread_count())};
      warp.pass_barrier();
    }
    if (++own_.barriers > kEndless / 100) throw std::runtime_error("it never ends, at " + kernel_.where(barrier.at));
    wake_all();
  }

  void add_counts() {
    counts_.instructions += own_.instructions;
    counts_.sectors += std::exchange(memory_.sectors, 0);
    counts_.block_instructions = std::max(counts_.block_instructions, own_.instructions);
    counts_.barriers = std::max(counts_.barriers, own_.barriers);
    counts_.chain = std::max(counts_.chain, own_.chain);
  }

  Kernel& kernel_;
  const Launch& launch_;
  Counts &counts_, own_;
  Memory memory_;
  std::vector<Warp> warps_;
  std::vector<Warp*> running_;
  unsigned index_ = 0;
  int turn_length_ = 0;
};

}  // namespace

Counts run_grid(Kernel& kernel, const Launch& launch) {
  std::vector<Region> given;
  for (const auto& [space, offset, bytes] : kernel.variables) {
    if (space != Space::param) break;
    given.push_back({window(space) + offset, bytes, static_cast<char*>(launch.parameters[given.size()])});
  }
  given.insert(given.end(), launch.global_memory.begin(), launch.global_memory.end());

  std::vector<unsigned> unstarted(launch.block_count());
  std::iota(unstarted.begin(), unstarted.end(), 0);
  const auto start_another = [&](Block& block) {
    if (unstarted.empty()) return false;
    std::swap(unstarted[random_below(unstarted.size())], unstarted.back());
    block.start(unstarted.back());
    unstarted.pop_back();
    return true;
  };

  // A few blocks take turns, so that they can race.
  Counts counts;
  std::list<Block> resident;
  while (resident.size() < (launch.counting ? 1 : kResidentBlocks) && !unstarted.empty()) {
    start_another(resident.emplace_back(kernel, launch, given, resident.size(), counts));
  }
  while (!resident.empty()) {
    const auto block = std::next(resident.begin(), random_below(resident.size()));
    bool busy = true;
    for (int turns = 1 << random_below(8); busy && turns > 0; --turns) busy = block->step();
    if (!busy && !start_another(*block)) resident.erase(block);
  }
  return counts;
}

}  // namespace ptx
