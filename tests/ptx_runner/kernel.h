// A kernel that is ready to run: each statement has become a function that carries it out for a whole warp.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ptx_runner/syntax.h"

namespace ptx {

constexpr int kWarp = 32;
using Mask = uint32_t;  // a bit for each lane

// A register of any type. The bits above a value's own width mean nothing, and whoever reads it drops them.
using Bits = uint64_t;
struct alignas(64) Lanes {
  Bits of[kWarp];
};

struct Operand {
  int index = 0;  // among the warp's registers, or the kernel's constants
  bool constant = false, negated = false;
  int64_t offset = 0;
  std::vector<Operand> parts;
};

class Warp;
using Action = std::function<void(Warp&, Mask)>;

enum class Flow { onward, branch, exit, meet_warp, meet_block };

struct Instruction {
  Flow flow = Flow::onward;
  bool may_join = false;  // other lanes can arrive here by a branch
  bool yields = false;    // talks to other warps, so they get a turn after it
  int target = 0;         // of a branch
  int rank = 0;           // of lanes that have parted, those at the lowest rank run first
  int position = -1;
  uint64_t issued = 0;
  Action action;
  std::optional<Operand> guard;
  Operand party;  // meet_warp: the lanes to wait for. meet_block: the thread's vote
};

// Global addresses are the host's own. The other spaces lie in windows that no host address reaches.
enum class Space : uint64_t { global, shared, local, param };
constexpr uint64_t window(Space space) { return static_cast<uint64_t>(space) << 60; }

struct Variable {
  Space space;
  uint64_t offset, bytes;
};

// Where a thread is in its launch, which it reads from special registers.
struct Coordinates {
  unsigned thread, threads[3], block[3], blocks[3];
};

struct SpecialRegister {
  int index;
  std::function<unsigned(const Coordinates&)> value;
};

struct Kernel {
  // Throws if any instruction is unknown, whether or not it would run.
  Kernel(const syntax::Module& module, const std::string& symbol);

  std::string where(int at) const { return module.describe(code[at].position); }

  const syntax::Module& module;
  std::string name;
  unsigned most_threads;
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  int register_count = 0;
  std::vector<SpecialRegister> special_registers;
  std::vector<Variable> variables;  // the parameters come first
};

// Ranks the instructions so that lanes which part at a branch, or leave a loop early, wait for the others.
void rank_for_convergence(std::vector<Instruction>& code);

}  // namespace ptx
