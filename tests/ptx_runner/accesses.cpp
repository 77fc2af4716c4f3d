// Loads, stores and atomics. Each is seen by all threads at once, so fences have nothing to do.
#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

std::optional<Space> take_space(Statement& s) {
  if (s.take("global")) return Space::global;
  if (s.take("shared") || s.take("shared::cta")) return Space::shared;
  if (s.take("local")) return Space::local;
  if (s.take("param")) return Space::param;
  return std::nullopt;
}

// Returns whether the access is meant to be seen by threads that are still running.
bool take_ordering(Statement& s) {
  s.take_any({"cta", "gl", "gpu", "sys"});
  return s.take_any({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc"}) != "";
}

// An operand in brackets, and how much lies there.
struct Address {
  Operand operand;
  std::optional<Space> space;  // none for a generic address
  unsigned bytes;

  // Checks each lane's address, and finds the host memory behind it.
  std::array<char*, kWarp> locate(Warp& warp, Mask lanes) const {
    const Bits used = space == Space::shared ? 0xffffffff : ~Bits{0}, start = space ? window(*space) : 0;
    const Bits *bases = warp.read(operand).of, offset = operand.offset;
    Lanes generic;
    for (int lane = 0; lane < kWarp; ++lane) generic.of[lane] = ((bases[lane] + offset) & used) + start;
    return warp.memory.locate(generic, lanes, bytes, warp.first_thread());
  }
};

// A load or a store of one value or a vector.
struct Transfer {
  Address address;
  std::vector<Operand> values;
  Type type;

  Transfer(Statement& s, const Operand& place, const Operand& value)
      : address{place, take_space(s), 0},
        values(value.parts.empty() ? std::vector{value} : value.parts),
        type(s.type()) {
    s.instruction.yields = take_ordering(s);
    s.take("nc"), s.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"}), s.take_any({"v2", "v4"});
    address.bytes = values.size() * type.bits / 8;
  }
};

template <class T>
Action load(const Transfer& transfer) {
  const bool uniform = transfer.address.space == Space::param && transfer.address.operand.constant;
  return [=](Warp& warp, Mask lanes) {
    const auto places = transfer.address.locate(warp, uniform ? 1 : lanes);
    for (size_t i = 0; i < transfer.values.size(); ++i) {
      const auto fetch = [&](int lane) { return reinterpret_cast<const T*>(places[lane])[i]; };
      Lanes result;
      if (uniform) {
        std::fill_n(result.of, kWarp, fetch(0));
      } else if (lanes == ~Mask{0}) {
        for (int lane = 0; lane < kWarp; ++lane) result.of[lane] = fetch(lane);
      } else {
        for (int lane : LanesOf{lanes}) result.of[lane] = fetch(lane);
      }
      if (const Type type = transfer.type; type.sign()) {
        for (Bits& bits : result.of) bits = type.extend(bits);
      }
      warp.write(transfer.values[i], result, lanes);
    }
  };
}

template <class T>
Action store(const Transfer& transfer) {
  return [=](Warp& warp, Mask lanes) {
    const auto places = transfer.address.locate(warp, lanes);
    const int first = random_below(kWarp);  // of lanes that write to one place, any may win
    for (size_t i = 0; i < transfer.values.size(); ++i) {
      const Lanes& values = warp.read(transfer.values[i]);
      for (const Mask part : {lanes & ~0u << first, lanes & ~(~0u << first)}) {
        for (int lane : LanesOf{part}) reinterpret_cast<T*>(places[lane])[i] = values.of[lane];
      }
    }
  };
}

// `atom old, [place], value`, or `red [place], value`. A `cas` has the expected value before the new one.
Action atomic(Statement& s) {
  const Type type = s.type();
  const bool returns = s.is("atom"), compares = s.take("cas");
  const Address address{s.operands.at(returns), take_space(s), static_cast<unsigned>(type.bits / 8)};
  const auto combine = compares ? nullptr : take_reduction(s);
  take_ordering(s);
  s.instruction.yields = true;
  return [=, operands = s.operands](Warp& warp, Mask lanes) {
    const auto places = address.locate(warp, lanes);
    const Lanes &first = warp.read(operands[returns + 1]), &last = warp.read(operands.back());
    Lanes old{};
    const int scramble = random_below(kWarp);
    for (int turn = 0; turn < kWarp; ++turn) {
      const int lane = turn ^ scramble;
      if (!(lanes >> lane & 1)) continue;
      Bits& before = old.of[lane];
      std::memcpy(&before, places[lane], address.bytes);
      if (compares && before != (first.of[lane] & type.mask())) continue;
      const Bits after = compares ? last.of[lane] : combine(before, last.of[lane]);
      std::memcpy(places[lane], &after, address.bytes);
    }
    if (returns) warp.write(operands[0], old, lanes);
  };
}

template <class Make>
Action by_width(const Transfer& transfer, Make make) {
  const int bits = transfer.type.bits;
  return bits == 8 ? make(uint8_t{}) : bits == 16 ? make(uint16_t{}) : bits == 32 ? make(uint32_t{}) : make(uint64_t{});
}

}  // namespace

Action decode_memory(Statement& s) {
  if (s.is("ld") || s.is("ldu")) {
    const Transfer transfer(s, s.operands.at(1), s.operands.at(0));
    return by_width(transfer, [&](auto element) { return load<decltype(element)>(transfer); });
  }
  if (s.is("st")) {
    const Transfer transfer(s, s.operands.at(0), s.operands.at(1));
    return by_width(transfer, [&](auto element) { return store<decltype(element)>(transfer); });
  }
  if (s.is("atom") || s.is("red")) return atomic(s);
  if (s.is("cvta")) {
    const Bits start = window(take_space(s).value());
    return lanewise<1>(s, [shift = s.take("to") ? -start : start](Bits address) { return address + shift; });
  }
  if (s.is("membar") || s.is("fence") || s.is("nanosleep") || s.is("prefetch")) {
    take_ordering(s), take_space(s), s.take_any({"L1", "L2"});
    s.instruction.yields = !s.is("prefetch");
    return [](Warp&, Mask) {};
  }
  return nullptr;
}

}  // namespace ptx
