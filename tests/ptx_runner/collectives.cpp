// Instructions at which the lanes of a warp, or the threads of a block, meet. Their actions run once all have come.
#include "ptx_runner/decoding.h"

namespace ptx {
namespace {

// The result, and the predicate that may follow it after a `|`.
void write_pair(Warp& warp, const Operand& to, const Lanes& result, const Lanes& predicate, Mask lanes) {
  warp.write(to.parts.empty() ? to : to.parts[0], result, lanes);
  if (!to.parts.empty()) warp.write(to.parts[1], predicate, lanes);
}

// shfl.sync.MODE result|in_range, value, lane or distance, bounds, members
Action shuffle(Statement& s) {
  const auto from = [&](auto source_of, bool downwards) -> Action {
    return [=, operands = s.operands](Warp& warp, Mask lanes) {
      constexpr Bits kJunk = 0x7ec5c5c5;
      const Lanes &values = warp.read(operands[1]), &choices = warp.read(operands[2]);
      const Lanes &bounds = warp.read(operands[3]), &members = warp.read(operands[4]);
      Lanes result, in_range;
      for (int lane = 0; lane < kWarp; ++lane) {
        const int segment = bounds.of[lane] >> 8 & 31, bound = (lane & segment) | (bounds.of[lane] & 31 & ~segment);
        const int wanted = source_of(lane, static_cast<int>(choices.of[lane] & 31), segment);
        in_range.of[lane] = downwards ? wanted >= bound : wanted <= bound;
        const int source = in_range.of[lane] ? wanted : lane;
        result.of[lane] = (lanes & members.of[lane]) >> source & 1 ? values.of[source] : kJunk;
      }
      write_pair(warp, operands[0], result, in_range, lanes);
    };
  };
  if (s.take("up")) return from([](int lane, int by, int) { return lane - by; }, true);
  if (s.take("down")) return from([](int lane, int by, int) { return lane + by; }, false);
  if (s.take("bfly")) return from([](int lane, int by, int) { return lane ^ by; }, false);
  if (s.take("idx"))
    return from([](int lane, int at, int segment) { return (lane & segment) | (at & ~segment); }, false);
  return nullptr;
}

// vote.sync.MODE result, predicate, members
Action vote(Statement& s) {
  const auto by = [&](auto outcome) -> Action {
    return [=, operands = s.operands](Warp& warp, Mask lanes) {
      const Mask ayes = warp.votes(operands[1]);
      Lanes result = warp.read(operands[2]);
      for (Bits& members : result.of) members = outcome(ayes & lanes & members, lanes & members);
      warp.write(operands[0], result, lanes);
    };
  };
  if (s.take("ballot")) return by([](Mask ayes, Mask) { return ayes; });
  if (s.take("any")) return by([](Mask ayes, Mask) { return ayes != 0; });
  if (s.take("all")) return by([](Mask ayes, Mask voters) { return ayes == voters; });
  if (s.take("uni")) return by([](Mask ayes, Mask voters) { return ayes == voters || ayes == 0; });
  return nullptr;
}

// match.MODE.sync lanes with the same value|whether all have it, value, members
Action match(Statement& s) {
  return [all = s.take_any({"any", "all"}) == "all", type = s.type(), operands = s.operands](Warp& warp, Mask lanes) {
    const Lanes &values = warp.read(operands[1]), &members = warp.read(operands[2]);
    Lanes result, unanimous;
    for (int lane : LanesOf{lanes}) {
      Mask same = 0;
      for (int other = 0; other < kWarp; ++other)
        same |= Mask{!type.extend(values.of[other] ^ values.of[lane])} << other;
      const Mask voters = lanes & members.of[lane];
      unanimous.of[lane] = (same & voters) == voters;
      result.of[lane] = all && !unanimous.of[lane] ? 0 : same & voters;
    }
    write_pair(warp, operands[0], result, unanimous, lanes);
  };
}

// redux.sync.OPERATION result, value, members
Action reduce(Statement& s) {
  return [combine = take_reduction(s), operands = s.operands](Warp& warp, Mask lanes) {
    const Lanes &values = warp.read(operands[1]), &members = warp.read(operands[2]);
    Lanes result;
    for (Mask left = lanes; left;) {
      const int first = __builtin_ctz(left);
      const Mask group = lanes & members.of[first];
      Bits total = values.of[first];
      for (int lane : LanesOf{group & ~(1u << first)}) total = combine(total, values.of[lane]);
      for (int lane : LanesOf{group}) result.of[lane] = total;
      left &= ~group;
    }
    warp.write(operands[0], result, lanes);
  };
}

Action broadcast(const Operand& to, std::function<Bits(Warp&, Mask)> value) {
  return [=](Warp& warp, Mask lanes) {
    Lanes result;
    std::fill_n(result.of, kWarp, value(warp, lanes));
    warp.write(to, result, lanes);
  };
}

// `bar.sync 0`, or `bar.red.OPERATION result, 0, predicate`. Barriers for a part of the block are not known.
Action barrier(Statement& s) {
  s.instruction.flow = Flow::meet_block;
  s.take("cta"), s.take("aligned");
  if (s.take("sync") && s.operands.size() == 1) {
    s.instruction.party = s.operands[0];
    return [](Warp&, Mask) {};
  }
  if (!s.take("red") || s.operands.size() != 3) throw std::runtime_error("only whole blocks can meet");
  s.instruction.party = s.operands[2];
  if (s.take("popc")) return broadcast(s.operands[0], [](Warp& warp, Mask) { return warp.poll.ayes; });
  if (s.take("or")) return broadcast(s.operands[0], [](Warp& warp, Mask) { return warp.poll.ayes > 0; });
  if (s.take("and"))
    return broadcast(s.operands[0], [](Warp& warp, Mask) { return warp.poll.ayes == warp.poll.voters; });
  return nullptr;
}

}  // namespace

Action decode_collective(Statement& s) {
  if (s.is("trap")) return [](Warp&, Mask) { throw std::runtime_error("trap"); };
  if (s.is("activemask")) return broadcast(s.operands.at(0), [](Warp&, Mask lanes) { return lanes; });
  if (s.is("barrier") || (s.is("bar") && !s.take("warp"))) return barrier(s);
  if (!(s.is("bar") || s.is("shfl") || s.is("vote") || s.is("match") || s.is("redux")) || !s.take("sync"))
    return nullptr;
  s.instruction.flow = Flow::meet_warp;
  s.instruction.party = s.operands.back();
  if (s.is("bar")) return [](Warp&, Mask) {};
  return s.is("shfl") ? shuffle(s) : s.is("vote") ? vote(s) : s.is("match") ? match(s) : reduce(s);
}

}  // namespace ptx
