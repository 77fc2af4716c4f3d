// Arithmetic and logic on integers and predicates.
#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

constexpr Type kWord = {Type::kUnsigned, 32};

Bits low_bits(Bits count) { return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1; }

// Numbers wider than a register are added piece by piece, with `.cc` to set the carry and `addc` or `subc` to use it.
Action with_carry(Statement& s) {
  const bool adds = s.is("add") || s.is("addc"), uses = s.is("addc") || s.is("subc"), sets = s.take("cc");
  return [=, type = s.type(), operands = s.operands](Warp& warp, Mask lanes) {
    Lanes result;
    for (int lane : LanesOf{lanes}) {
      const __uint128_t a = warp.read(operands[1]).of[lane] & type.mask();
      const __uint128_t b = __uint128_t{warp.read(operands[2]).of[lane] & type.mask()} + (uses & warp.carry >> lane);
      const __uint128_t exact = adds ? a + b : a - b;
      result.of[lane] = exact;
      if (sets) warp.carry = (warp.carry & ~(1u << lane)) | static_cast<Mask>(exact >> type.bits & 1) << lane;
    }
    warp.write(operands[0], result, lanes);
  };
}

Action multiply(Statement& s) {
  const Type type = s.type();
  const auto with_addend = [&](auto product) {
    if (s.is("mul")) return lanewise<2>(s, product);
    return lanewise<3>(s, [=](Bits a, Bits b, Bits c) { return product(a, b) + c; });
  };
  if (s.take("lo") || s.take("wide"))
    return with_addend([=](Bits a, Bits b) { return type.extend(a) * type.extend(b); });
  if (!s.take("hi")) return nullptr;
  return with_addend([=](Bits a, Bits b) -> Bits {
    const auto widen = [&](Bits x) { return __uint128_t{type.ordered(x)} - type.sign(); };
    return widen(a) * widen(b) >> type.bits;
  });
}

Action divide(Statement& s) {
  return lanewise<2>(s, [type = s.type(), remainder = s.is("rem")](Bits a, Bits b) {
    a = type.extend(a), b = type.extend(b);
    if (b == 0) return ~Bits{0};  // PTX leaves it open
    const Bits quotient = !type.sign() ? a / b : b == ~Bits{0} ? -a : as<int64_t>(a) / as<int64_t>(b);
    return remainder ? a - quotient * b : quotient;
  });
}

Action compare(Statement& s) {
  const auto by = [&](auto holds) {
    return lanewise<2>(
        s, [=, type = s.type()](Bits a, Bits b) -> Bits { return holds(type.ordered(a), type.ordered(b)); });
  };
  if (s.take("eq")) return by(std::equal_to());
  if (s.take("ne")) return by(std::not_equal_to());
  if (s.take("lt") || s.take("lo")) return by(std::less());
  if (s.take("le") || s.take("ls")) return by(std::less_equal());
  if (s.take("gt") || s.take("hi")) return by(std::greater());
  if (s.take("ge") || s.take("hs")) return by(std::greater_equal());
  return nullptr;
}

Action arithmetic(Statement& s) {
  const Type type = s.type();
  if (s.is("add") || s.is("sub") || s.is("addc") || s.is("subc")) {
    if (Statement(s).take("cc") || s.is("addc") || s.is("subc")) return with_carry(s);
    return s.is("add") ? lanewise<2>(s, std::plus<Bits>()) : lanewise<2>(s, std::minus<Bits>());
  }
  if (s.is("mul") || s.is("mad")) return multiply(s);
  if (s.is("div") || s.is("rem")) return divide(s);
  if (s.is("neg")) return lanewise<1>(s, std::negate<Bits>());
  if (s.is("abs")) return lanewise<1>(s, [=](Bits a) { return a & type.sign() ? -a : a; });
  if (s.is("min")) return lanewise<2>(s, [=](Bits a, Bits b) { return type.ordered(b) < type.ordered(a) ? b : a; });
  if (s.is("max")) return lanewise<2>(s, [=](Bits a, Bits b) { return type.ordered(b) > type.ordered(a) ? b : a; });
  if (s.is("setp")) return compare(s);
  return nullptr;
}

Action logic(Statement& s) {
  if (s.is("and")) return lanewise<2>(s, std::bit_and<Bits>());
  if (s.is("or")) return lanewise<2>(s, std::bit_or<Bits>());
  if (s.is("xor")) return lanewise<2>(s, std::bit_xor<Bits>());
  if (s.is("not")) return lanewise<1>(s, std::bit_not<Bits>());
  if (!s.is("lop3")) return nullptr;
  return lanewise<4>(s, [](Bits a, Bits b, Bits c, Bits table) {
    Bits result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}

// Unlike C++, PTX defines shifts by the type's width and more.
Action shift(Statement& s) {
  const Type type = s.type();
  if (s.is("shl")) {
    return lanewise<2>(s, [](Bits a, Bits by) { return a << (by & 63) & -Bits{kWord.extend(by) < 64}; });
  }
  if (s.is("shr") && type.sign()) {
    return lanewise<2>(s, [=](Bits a, Bits by) -> Bits {
      return static_cast<int64_t>(type.extend(a)) >> std::min<Bits>(kWord.extend(by), 63);
    });
  }
  if (s.is("shr")) {
    return lanewise<2>(s, [=](Bits a, Bits by) { return type.extend(a) >> (by & 63) & -Bits{kWord.extend(by) < 64}; });
  }
  if (!s.is("shf")) return nullptr;
  const bool left = s.take_any({"l", "r"}) == "l", wraps = s.take_any({"wrap", "clamp"}) == "wrap";
  return lanewise<3>(s, [=](Bits low, Bits high, Bits by) {
    const Bits both = high << 32 | kWord.extend(low), count = wraps ? by & 31 : std::min<Bits>(kWord.extend(by), 32);
    return both >> (left ? 32 - count : count);
  });
}

Action count_bits(Statement& s) {
  const Type type = s.type();
  const auto length = [](Bits a) -> Bits { return a ? 64 - __builtin_clzll(a) : 0; };
  if (s.is("popc")) return lanewise<1>(s, [=](Bits a) -> Bits { return __builtin_popcountll(type.extend(a)); });
  if (s.is("clz")) return lanewise<1>(s, [=](Bits a) { return type.bits - length(type.extend(a)); });
  if (s.is("bfind")) {
    return lanewise<1>(s, [=, as_shift = s.take("shiftamt")](Bits a) {
      const Bits found = length(type.extend(a & type.sign() ? ~a : a));
      return as_shift && found ? type.bits - found : found - 1;
    });
  }
  if (!s.is("fns")) return nullptr;
  return lanewise<3>(s, [](Bits mask, Bits base, Bits offset) -> Bits {
    const int steps = as<int>(offset);
    if (steps == 0) return mask >> (base & 31) & 1 ? base : -1;
    for (int at = base & 31, left = std::abs(int64_t{steps}) % 64; at >= 0 && at < 32; at += steps > 0 ? 1 : -1) {
      if (mask >> at & 1 && --left == 0) return at;
    }
    return -1;
  });
}

Action rearrange_bits(Statement& s) {
  const Type type = s.type();
  if (s.is("brev")) {
    return lanewise<1>(s, [=](Bits a) {
      a = (a & 0x5555555555555555) << 1 | (a >> 1 & 0x5555555555555555);
      a = (a & 0x3333333333333333) << 2 | (a >> 2 & 0x3333333333333333);
      a = (a & 0x0f0f0f0f0f0f0f0f) << 4 | (a >> 4 & 0x0f0f0f0f0f0f0f0f);
      return __builtin_bswap64(a) >> (64 - type.bits);
    });
  }
  if (s.is("bfe")) {
    return lanewise<3>(s, [=](Bits a, Bits start, Bits count) -> Bits {
      start &= 255, count &= 255;
      if (count == 0) return 0;
      const Bits field = (__int128_t{type.ordered(a)} - type.sign()) >> std::min<Bits>(start, 64);
      return Type{type.kind, static_cast<int>(std::min<Bits>(count, 64))}.extend(field);
    });
  }
  if (s.is("bfi")) {
    return lanewise<4>(s, [](Bits field, Bits into, Bits start, Bits count) {
      if ((start &= 255) >= 64) return into;
      const Bits place = low_bits(count & 255) << start;
      return (into & ~place) | (field << start & place);
    });
  }
  if (s.is("bmsk") && s.take("clamp")) {
    return lanewise<2>(s, [](Bits start, Bits count) {
      return low_bits(kWord.extend(count)) << std::min<Bits>(kWord.extend(start), 32);
    });
  }
  if (!s.is("prmt")) return nullptr;
  return lanewise<3>(s, [](Bits low, Bits high, Bits choices) {
    Bits result = 0;
    for (int i = 0; i < 4; ++i, choices >>= 4) {
      const Bits byte = (high << 32 | kWord.extend(low)) >> (choices & 7) * 8 & 255;
      result |= (choices & 8 ? (byte >> 7) * 255 : byte) << i * 8;
    }
    return result;
  });
}

}  // namespace

Action decode_integer(Statement& statement) {
  if (!statement.has_type() || statement.type().is_floating()) return nullptr;
  for (const auto group : {arithmetic, logic, shift, count_bits, rearrange_bits}) {
    if (Action action = group(statement)) return action;
  }
  return nullptr;
}

}  // namespace ptx
