// What the families of instructions share while they turn statements into actions.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "ptx_runner/warp.h"

namespace ptx {

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kBrainFloat } kind;
  int bits;
  int count = 1;  // 2 for f16x2 and bf16x2

  bool is_floating() const { return kind == kFloat || kind == kBrainFloat; }
  Bits mask() const { return ~Bits{0} >> (64 - bits); }
  Bits sign() const { return Bits{kind == kSigned} << (bits - 1); }

  // An integer of this type in 64 bits.
  Bits extend(Bits value) const { return ((value & mask()) ^ sign()) - sign(); }
  // An unsigned number that orders as the integer does.
  Bits ordered(Bits value) const { return (value & mask()) ^ sign(); }

  double to_double(Bits value) const;
  Bits from_double(double value) const;
};

template <class T>
T as(Bits bits) {
  const std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>> own = bits;
  T value;
  std::memcpy(&value, &own, sizeof value);
  return value;
}

template <class T>
Bits bits_of(T value) {
  std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>> own;
  std::memcpy(&own, &value, sizeof own);
  return own;
}

// An opcode such as `ld.global.v4.f32`, with its operands. Decoding takes the modifiers that it understands, and any
// that is left over makes the instruction unknown.
class Statement {
 public:
  Statement(const std::string& opcode, Instruction& instruction);

  bool is(std::string_view name) const { return name == name_; }
  bool take(std::string_view modifier);
  // The first of these that is there, or "".
  std::string_view take_any(std::initializer_list<std::string_view> modifiers);
  void require_all_taken() const;

  // Most opcodes have one type. `cvt` has the result's and then the source's.
  Type type(int which = 0) const { return types_.at(which); }
  bool has_type() const { return !types_.empty(); }

  Instruction& instruction;
  std::vector<Operand> operands;

 private:
  std::string name_;
  std::vector<std::string> modifiers_;
  std::vector<Type> types_;
};

template <class Function, size_t... kSource>
Action lanewise(const std::vector<Operand>& operands, Function function, std::index_sequence<kSource...>) {
  const auto is_plain = [](const Operand& operand) { return operand.parts.empty() && !operand.negated; };
  if (operands.size() != 1 + sizeof...(kSource) || !std::all_of(operands.begin(), operands.end(), is_plain)) {
    throw std::runtime_error("unexpected operands");
  }
  const std::array<Operand, 1 + sizeof...(kSource)> own = {operands[0], operands[1 + kSource]...};
  return [own, function](Warp& warp, Mask lanes) {
    const Bits* sources[] = {warp.read(own[1 + kSource]).of...};
    const Function of_lane = function;  // a copy, which the loop surely does not change
    Lanes result;
    for (int lane = 0; lane < kWarp; ++lane) result.of[lane] = of_lane(sources[kSource][lane]...);
    warp.write(own[0], result, lanes);
  };
}

// Sets the first operand to `function` of the others. So that the compiler can use SIMD, idle lanes are computed too.
template <int kSources, class Function>
Action lanewise(const Statement& statement, Function function) {
  return lanewise(statement.operands, function, std::make_index_sequence<kSources>());
}

// Each gives nothing if the statement is not of its family.
Action decode_collective(Statement& statement);
Action decode_memory(Statement& statement);
Action decode_move(Statement& statement);
Action decode_floating(Statement& statement);
Action decode_integer(Statement& statement);

// The operation of an `atom`, `red` or `redux`, as a function of two values.
std::function<Bits(Bits, Bits)> take_reduction(Statement& statement);

}  // namespace ptx
