// Instructions that pass bits on without reading them as numbers.
#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

// mov.b64 whole, {low, high}
Action pack(const Operand& whole, const std::vector<Operand>& parts, int width) {
  return [=](Warp& warp, Mask lanes) {
    Lanes result{};
    for (size_t i = 0; i < parts.size(); ++i) {
      const Lanes& part = warp.read(parts[i]);
      for (int lane = 0; lane < kWarp; ++lane)
        result.of[lane] |= part.of[lane] << (64 - width) >> (64 - width) << i * width;
    }
    warp.write(whole, result, lanes);
  };
}

// mov.b64 {low, high}, whole
Action unpack(const std::vector<Operand>& parts, const Operand& whole, int width) {
  return [=](Warp& warp, Mask lanes) {
    Lanes rest = warp.read(whole);
    for (const Operand& part : parts) {
      warp.write(part, rest, lanes);
      for (Bits& bits : rest.of) bits >>= width;
    }
  };
}

}  // namespace

Action decode_move(Statement& s) {
  if (s.is("selp")) return lanewise<3>(s, [](Bits a, Bits b, Bits takes_a) { return takes_a & 1 ? a : b; });
  if (s.is("cvt") && !s.type(0).is_floating() && !s.type(1).is_floating()) {
    return lanewise<1>(s, [to = s.type(0), from = s.type(1)](Bits a) { return to.extend(from.extend(a)); });
  }
  if (!s.is("mov")) return nullptr;
  const Operand &to = s.operands.at(0), &from = s.operands.at(1);
  if (!from.parts.empty()) return pack(to, from.parts, s.type().bits / from.parts.size());
  if (!to.parts.empty()) return unpack(to.parts, from, s.type().bits / to.parts.size());
  return lanewise<1>(s, [](Bits a) { return a; });
}

}  // namespace ptx
