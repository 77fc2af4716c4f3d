// Thirty-two lanes that share instructions. Lanes that part at a branch run one group after the other, so each
// path costs its own instructions, and they join again where the paths do.
#pragma once

#include "ptx_runner/chance.h"
#include "ptx_runner/kernel.h"
#include "ptx_runner/memory.h"

namespace ptx {

// Some lanes, and their next instruction.
struct Path {
  int at;
  Mask lanes;
};

class Warp {
 public:
  Warp(Kernel& kernel, Memory& memory, Lanes* registers) : memory(memory), kernel_(kernel), registers_(registers) {}

  // `place.thread` is the first lane's. If `loose`, lanes also part for no reason, as they may since Volta.
  void start(Coordinates place, unsigned lanes, bool loose);

  // Runs up to so many stretches without a branch. Returns false once each lane has exited or has to wait.
  bool run(int stretches);

  // Where lanes wait, once `run` has returned false.
  const std::vector<Path>& waiting() const { return waiting_; }
  Mask exited() const { return launched_ & ~alive_; }
  void pass_barrier();

  unsigned first_thread() const { return first_thread_; }

  const Lanes& read(const Operand& operand) const {
    return (operand.constant ? kernel_.constants.data() : registers_)[operand.index];
  }

  void write(const Operand& operand, const Lanes& __restrict values, Mask lanes) {
    Lanes& __restrict into = registers_[operand.index];
    if (lanes != ~Mask{0}) return blend(into, values, lanes);
    for (int lane = 0; lane < kWarp; ++lane) into.of[lane] = values.of[lane];
  }

  // The lanes in which a predicate holds.
  Mask votes(const Operand& predicate) const;

  Memory& memory;
  Mask carry = 0;
  struct {
    unsigned ayes, voters;
  } poll = {};          // of the block, at the latest barrier
  uint64_t issued = 0;  // instructions

 private:
  static void blend(Lanes& into, const Lanes& values, Mask lanes);
  static void add(std::vector<Path>& paths, Path path);

  Path take_next_path();
  bool run_stretch(Path path);
  void release_complete_parties();
  Mask complete_parties(Path path) const;
  void issue(int at, Mask lanes);
  [[noreturn]] void fail(int at, const std::string& fault) const;

  Kernel& kernel_;
  Lanes* registers_;
  unsigned first_thread_ = 0;
  Mask launched_ = 0, alive_ = 0;
  bool loose_ = false;
  Mask leaders_ = 0;  // these lanes run as far as they can before the others start
  std::vector<Path> ready_, waiting_;
};

}  // namespace ptx
