#include "ptx_runner/kernel.h"

#include <cxxabi.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <stdexcept>

#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

// Without namespaces and parameters, as in "sort_runs<float>".
std::string short_name(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> full(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr),
                                                    free);
  std::string name = full ? full.get() : symbol;
  for (const std::string noise : {"void ", "(anonymous namespace)::", "ssd::", "cuda::"}) {
    for (size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  }
  return name.substr(0, name.find('(', name.find('<') < name.find('(') ? name.find(">(") : 0));
}

std::function<unsigned(const Coordinates&)> special_register(const std::string& name) {
  using At = const Coordinates&;
  for (int axis = 0; axis < 3; ++axis) {
    const std::string suffix = {'.', "xyz"[axis]};
    if (name == "%ntid" + suffix) return [=](At at) { return at.threads[axis]; };
    if (name == "%ctaid" + suffix) return [=](At at) { return at.block[axis]; };
    if (name == "%nctaid" + suffix) return [=](At at) { return at.blocks[axis]; };
  }
  if (name == "%tid.x") return [](At at) { return at.thread % at.threads[0]; };
  if (name == "%tid.y") return [](At at) { return at.thread / at.threads[0] % at.threads[1]; };
  if (name == "%tid.z") return [](At at) { return at.thread / at.threads[0] / at.threads[1]; };
  if (name == "%laneid") return [](At at) { return at.thread % kWarp; };
  if (name == "%lanemask_eq") return [](At at) { return 1u << at.thread % kWarp; };
  if (name == "%lanemask_lt") return [](At at) { return ~(~0u << at.thread % kWarp); };
  if (name == "%lanemask_le") return [](At at) { return ~(~1u << at.thread % kWarp); };
  if (name == "%lanemask_ge") return [](At at) { return ~0u << at.thread % kWarp; };
  if (name == "%lanemask_gt") return [](At at) { return ~1u << at.thread % kWarp; };
  return nullptr;
}

// Gives registers, numbers and variables their places in the kernel, as they are first used.
class Names {
 public:
  Names(Kernel& kernel, const syntax::Entry& entry) : kernel_(kernel), entry_(entry) {
    for (const auto& variable : entry.variables) places_[variable.name] = place(variable);
  }

  Operand resolve(const syntax::Operand& written) {
    Operand operand;
    if (written.parts.empty()) {
      if (!places_.count(written.name)) places_.emplace(written.name, place(written.name));
      operand = places_[written.name];
    }
    operand.negated = written.negated, operand.offset = written.offset;
    for (const auto& part : written.parts) operand.parts.push_back(resolve(part));
    return operand;
  }

 private:
  Operand place(const std::string& name) {
    if (name == "WARP_SZ") return constant(kWarp);
    if (name[0] == '-' || std::isdigit(name[0])) return constant(number(name));
    for (const auto& variable : kernel_.module.variables) {
      if (variable.name == name) return place(variable);
    }
    if (const auto value = special_register(name)) {
      kernel_.special_registers.push_back({kernel_.register_count, value});
    } else if (name != "_" && !entry_.registers.count(name)) {
      throw std::runtime_error("unknown name " + name);
    }
    return {kernel_.register_count++, false, false, 0, {}};
  }

  // Variables lie apart, so that an overrun hits none, and are aligned no better than they ask.
  Operand place(const syntax::Variable& variable) {
    constexpr uint64_t kGap = 256;
    const Space space = variable.space == "param"   ? Space::param
                        : variable.space == "local" ? Space::local
                                                    : Space::shared;
    if (variable.bytes == 0) {
      kernel_.variables.push_back({space, kDynamicSharedOffset, 0});
    } else {
      kernel_.variables.push_back({space, (end_ / kGap + 2) * kGap + variable.alignment, variable.bytes});
      end_ = kernel_.variables.back().offset + variable.bytes;
    }
    return constant(kernel_.variables.back().offset);
  }

  Operand constant(Bits value) {
    std::fill_n(kernel_.constants.emplace_back().of, kWarp, value);
    return {static_cast<int>(kernel_.constants.size()) - 1, true, false, 0, {}};
  }

  static Bits number(const std::string& text) {
    if (text.find('.') != text.npos) throw std::runtime_error("unknown number " + text);
    const bool float_bits = text.size() > 2 && text[0] == '0' && std::string_view("fFdD").find(text[1]) != text.npos;
    return float_bits ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  static constexpr uint64_t kDynamicSharedOffset = 1 << 20;

  Kernel& kernel_;
  const syntax::Entry& entry_;
  std::map<std::string, Operand> places_;
  uint64_t end_ = 0;
};

Instruction decode(const syntax::Statement& written, const syntax::Entry& entry, Names& names) {
  Instruction instruction;
  instruction.position = written.position;
  if (!written.guard.name.empty()) instruction.guard = names.resolve(written.guard);
  Statement statement(written.opcode, instruction);
  if (statement.is("bra")) {
    statement.take("uni");
    instruction.flow = Flow::branch, instruction.target = entry.labels.at(written.operands.at(0).name);
  } else if (statement.is("ret") || statement.is("exit")) {
    instruction.flow = Flow::exit;
  } else {
    for (const auto& operand : written.operands) statement.operands.push_back(names.resolve(operand));
    for (const auto family : {decode_collective, decode_memory, decode_move, decode_floating, decode_integer}) {
      if ((instruction.action = family(statement))) break;
    }
    if (!instruction.action) throw std::runtime_error("no such operation");
  }
  statement.require_all_taken();
  return instruction;
}

}  // namespace

Kernel::Kernel(const syntax::Module& module, const std::string& symbol) : module(module), name(short_name(symbol)) {
  const syntax::Entry& entry = module.entries.at(symbol);
  most_threads = entry.most_threads;
  Names names(*this, entry);
  for (const auto& statement : entry.statements) {
    try {
      code.push_back(decode(statement, entry, names));
    } catch (const std::exception& error) {
      throw std::runtime_error(name + " at " + module.describe(statement.position) + ": unknown instruction " +
                               statement.opcode + " (" + error.what() + ")");
    }
  }
  code.emplace_back().flow = Flow::exit;  // a label may come last
  for (const auto& [label, at] : entry.labels) code[at].may_join = true;
  rank_for_convergence(code);
}

}  // namespace ptx
