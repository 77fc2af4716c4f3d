#include "ptx_runner/decoding.h"

#include <cmath>
#include <sstream>

namespace ptx {
namespace {

const std::map<std::string, Type> kTypes = {{"pred", {Type::kUnsigned, 1}},        {"b8", {Type::kUnsigned, 8}},
                                            {"b16", {Type::kUnsigned, 16}},        {"b32", {Type::kUnsigned, 32}},
                                            {"b64", {Type::kUnsigned, 64}},        {"u8", {Type::kUnsigned, 8}},
                                            {"u16", {Type::kUnsigned, 16}},        {"u32", {Type::kUnsigned, 32}},
                                            {"u64", {Type::kUnsigned, 64}},        {"s8", {Type::kSigned, 8}},
                                            {"s16", {Type::kSigned, 16}},          {"s32", {Type::kSigned, 32}},
                                            {"s64", {Type::kSigned, 64}},          {"f16", {Type::kFloat, 16}},
                                            {"f32", {Type::kFloat, 32}},           {"f64", {Type::kFloat, 64}},
                                            {"bf16", {Type::kBrainFloat, 16}},     {"f16x2", {Type::kFloat, 16, 2}},
                                            {"bf16x2", {Type::kBrainFloat, 16, 2}}};

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

}  // namespace

double Type::to_double(Bits value) const {
  if (kind == kBrainFloat) return as<float>(value << 16);
  return bits == 16 ? static_cast<float>(as<Half>(value)) : bits == 32 ? as<float>(value) : as<double>(value);
}

Bits Type::from_double(double value) const {
  if (bits == 64) return bits_of(value);
  if (std::isnan(value)) return mask() >> 1;  // the GPU's one NaN
  if (kind == kFloat && bits == 16) return bits_of(static_cast<Half>(value));
  const Bits single = bits_of(static_cast<float>(value));
  return bits == 32 ? single : (single + 0x7fff + (single >> 16 & 1)) >> 16;
}

Statement::Statement(const std::string& opcode, Instruction& instruction) : instruction(instruction) {
  std::istringstream words(opcode);
  std::getline(words, name_, '.');
  for (std::string word; std::getline(words, word, '.');) {
    if (kTypes.count(word)) {
      types_.push_back(kTypes.at(word));
    } else if (word.rfind("L1::", 0) != 0 && word.rfind("L2::", 0) != 0) {  // hints to the caches
      modifiers_.push_back(word);
    }
  }
}

bool Statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view Statement::take_any(std::initializer_list<std::string_view> modifiers) {
  for (std::string_view modifier : modifiers) {
    if (take(modifier)) return modifier;
  }
  return "";
}

void Statement::require_all_taken() const {
  if (!modifiers_.empty()) throw std::runtime_error("no such modifier: " + modifiers_[0]);
}

std::function<Bits(Bits, Bits)> take_reduction(Statement& statement) {
  const Type type = statement.type();
  if (type.is_floating()) {
    if (type.count != 1 || !statement.take("add")) throw std::runtime_error("no such reduction");
    return [=](Bits a, Bits b) { return type.from_double(type.to_double(a) + type.to_double(b)); };
  }
  if (statement.take("add")) return std::plus<Bits>();
  if (statement.take("and")) return std::bit_and<Bits>();
  if (statement.take("or")) return std::bit_or<Bits>();
  if (statement.take("xor")) return std::bit_xor<Bits>();
  if (statement.take("min")) return [=](Bits a, Bits b) { return type.ordered(b) < type.ordered(a) ? b : a; };
  if (statement.take("max")) return [=](Bits a, Bits b) { return type.ordered(b) > type.ordered(a) ? b : a; };
  if (statement.take("exch")) return [](Bits, Bits b) { return b; };
  if (statement.take("inc")) return [=](Bits a, Bits b) { return type.extend(a) >= type.extend(b) ? 0 : a + 1; };
  if (statement.take("dec")) return [=](Bits a, Bits b) { return type.extend(a) - 1 >= type.extend(b) ? b : a - 1; };
  throw std::runtime_error("no such reduction");
}

}  // namespace ptx
