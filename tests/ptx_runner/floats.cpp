// Floating-point arithmetic and conversions. Instructions marked `approx` give the correctly rounded result here.
#include <cfenv>
#include <cmath>
#include <limits>

#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

// The modifiers `ftz`, which takes denormals for zero, and `sat`, which clamps the result to 0-1.
struct Limits {
  bool flushes, saturates;
  explicit Limits(Statement& s) : flushes(s.take("ftz")), saturates(s.take("sat")) {}

  template <class T>
  T of_source(T x) const {
    return flushes && std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(T{0}, x) : x;
  }
  template <class T>
  T of_result(T x) const {
    return !saturates ? of_source(x) : x > 0 ? std::min(of_source(x), T{1}) : 0;
  }
};

// The GPU has one NaN for float32, and it is positive. x86 makes a negative one.
Bits result_bits(float x) { return x != x ? 0x7fffffff : bits_of(x); }

template <int kSources, class Function>
Action compute(Statement& s, Function function) {
  const Type type = s.type();
  const Limits limits(s);
  if (type.bits == 64) return lanewise<kSources>(s, [=](auto... x) { return bits_of(function(as<double>(x)...)); });
  if (type.bits == 32 && !limits.flushes && !limits.saturates) {
    return lanewise<kSources>(s, [=](auto... x) { return result_bits(function(as<float>(x)...)); });
  }
  if (type.bits == 32) {
    return lanewise<kSources>(
        s, [=](auto... x) { return result_bits(limits.of_result(function(limits.of_source(as<float>(x))...))); });
  }
  if (limits.flushes) throw std::runtime_error("no ftz for 16 bits");
  return lanewise<kSources>(s, [=](auto... x) __attribute__((noinline)) {
    const auto half = [&](int at) { return type.from_double(limits.of_result(function(type.to_double(x >> at)...))); };
    return half(0) | (type.count == 2 ? half(16) << 16 : 0);
  });
}

// Runs the action under the statement's rounding mode.
Action rounded(Statement& s, Action action) {
  const std::string_view name = s.take_any({"rn", "rz", "rm", "rp"});
  if (!action || name == "" || name == "rn") return action;
  if (s.type().bits == 16) throw std::runtime_error("16 bits round only to the nearest");
  return [action, mode = name == "rz"   ? FE_TOWARDZERO
                         : name == "rm" ? FE_DOWNWARD
                                        : FE_UPWARD](Warp& warp, Mask lanes) {
    std::fesetround(mode);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

// NaN loses unless the modifier `NaN` is there, and -0 is less than 0.
Action extreme(Statement& s) {
  const Type type = s.type();
  const bool greatest = s.is("max"), keeps_nan = s.take("NaN");
  if (type.bits == 32 && !keeps_nan && !Statement(s).take("ftz")) {  // the usual case, in a form that suits SIMD
    return lanewise<2>(s, [flip = greatest ? ~0u : 0u](Bits a, Bits b) {
      const auto rank = [&](uint32_t x) {
        return (x << 1 > 0xff000000 ? ~0u : 0u) | ((x >> 31 ? ~x : x | 1u << 31) ^ flip);
      };
      return rank(b) < rank(a) ? b : a;
    });
  }
  return compute<2>(s, [=](auto a, auto b) {
    if (a != a || b != b) return (a != a) == keeps_nan ? a : b;
    return (b < a || (b == a && std::signbit(b))) != greatest ? b : a;
  });
}

Action arithmetic(Statement& s) {
  if (s.is("add")) return compute<2>(s, std::plus());
  if (s.is("sub")) return compute<2>(s, std::minus());
  if (s.is("mul")) return compute<2>(s, std::multiplies());
  if (s.is("fma") || s.is("mad")) return compute<3>(s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  if (s.is("neg")) return compute<1>(s, std::negate());
  if (s.is("abs")) return compute<1>(s, [](auto a) { return std::abs(a); });
  if (s.is("min") || s.is("max")) return extreme(s);
  if (s.is("copysign")) {
    const Bits sign = Bits{1} << (s.type().bits - 1);
    return lanewise<2>(s, [=](Bits from, Bits to) { return (from & sign) | (to & ~sign); });
  }
  s.take_any({"approx", "full"});
  if (s.is("div")) return compute<2>(s, std::divides());
  if (s.is("rcp")) return compute<1>(s, [](auto a) { return 1 / a; });
  if (s.is("sqrt")) return compute<1>(s, [](auto a) { return std::sqrt(a); });
  if (s.is("rsqrt")) return compute<1>(s, [](auto a) { return 1 / std::sqrt(a); });
  if (s.is("ex2")) return compute<1>(s, [](auto a) { return std::exp2(a); });
  if (s.is("lg2")) return compute<1>(s, [](auto a) { return std::log2(a); });
  if (s.is("tanh")) return compute<1>(s, [](auto a) { return std::tanh(a); });
  return nullptr;
}

// A comparison is the set of outcomes for which it holds.
Action compare(Statement& s) {
  enum : Bits { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  constexpr const char* kNames[] = {"",    "lt",  "eq",  "le",  "gt",  "ne",  "ge", "num",
                                    "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  const auto name = std::find_if(std::begin(kNames), std::end(kNames), [&](const char* name) { return s.take(name); });
  const Type type = s.type();
  if (name == std::end(kNames) || type.count != 1) return nullptr;
  const auto holds = [outcomes = static_cast<Bits>(name - kNames)](auto a, auto b) -> Bits {
    return (outcomes & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
  };
  const Limits limits(s);
  if (type.bits == 32 && !limits.flushes) {
    return lanewise<2>(s, [=](Bits a, Bits b) { return holds(as<float>(a), as<float>(b)); });
  }
  return lanewise<2>(s, [=](auto... x) { return holds(limits.of_source(type.to_double(x))...); });
}

Action classify(Statement& s) {
  const auto by = [&](bool (*holds)(double)) {
    return lanewise<1>(s, [=, type = s.type()](Bits a) -> Bits { return holds(type.to_double(a)); });
  };
  if (s.take("finite")) return by([](double a) { return std::isfinite(a); });
  if (s.take("infinite")) return by([](double a) { return std::isinf(a); });
  if (s.take("number")) return by([](double a) { return !std::isnan(a); });
  if (s.take("notanumber")) return by([](double a) { return std::isnan(a); });
  return nullptr;
}

// Clamps to the integer type's range.
Bits to_integer(double whole, Type to, Type from) {
  if (std::isnan(whole)) return to.bits == 64 || from.bits == 64 ? to.extend(Bits{1} << (to.bits - 1)) : 0;
  const Bits greatest = to.mask() - to.sign();
  if (whole >= static_cast<double>(greatest)) return greatest;
  if (whole <= -static_cast<double>(to.sign())) return -to.sign();
  return whole < 0 ? -static_cast<Bits>(-whole) : static_cast<Bits>(whole);
}

Action convert(Statement& s) {
  const Type to = s.type(0), from = s.type(1);
  if (!from.is_floating()) {
    return lanewise<1>(s, [=](Bits a) {
      const auto nearest = [&](auto x) { return to.bits == 64 ? static_cast<double>(x) : static_cast<float>(x); };
      return to.from_double(from.sign() ? nearest(as<int64_t>(from.extend(a))) : nearest(from.extend(a)));
    });
  }
  if (to.count == 2) {
    return lanewise<2>(s, [=](Bits high, Bits low) {
      return to.from_double(from.to_double(high)) << 16 | to.from_double(from.to_double(low));
    });
  }
  const std::string_view mode = s.take_any({"rni", "rzi", "rmi", "rpi"});
  double (*const whole)(double) = mode == "rni" ? nearbyint : mode == "rzi" ? trunc : mode == "rmi" ? floor : ceil;
  return lanewise<1>(s, [=, limits = Limits(s), to_whole = mode != ""](Bits a) {
    const double exact = limits.of_source(from.to_double(a)), value = to_whole ? whole(exact) : exact;
    return to.is_floating() ? to.from_double(limits.of_result(value)) : to_integer(value, to, from);
  });
}

}  // namespace

Action decode_floating(Statement& s) {
  if (s.is("cvt")) return rounded(s, convert(s));
  if (!s.has_type() || !s.type().is_floating()) return nullptr;
  if (s.is("setp")) return compare(s);
  if (s.is("testp")) return classify(s);
  return rounded(s, arithmetic(s));
}

}  // namespace ptx
