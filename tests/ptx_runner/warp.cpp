#include "ptx_runner/warp.h"

#include <algorithm>
#include <stdexcept>

namespace ptx {

void Warp::start(Coordinates place, unsigned lanes, bool loose) {
  first_thread_ = place.thread, loose_ = loose, issued = 0;
  launched_ = alive_ = leaders_ = ~Mask{0} >> (kWarp - lanes);
  ready_ = {{0, alive_}};
  for (const auto& [index, value] : kernel_.special_registers) {
    for (int lane = 0; lane < kWarp; ++lane) {
      place.thread = first_thread_ + lane;
      registers_[index].of[lane] = value(place);
    }
  }
}

bool Warp::run(int stretches) {
  if (loose_) leaders_ = random_below(uint64_t{1} << kWarp);
  while (!ready_.empty() && stretches-- > 0 && run_stretch(take_next_path())) continue;
  return !ready_.empty();
}

void Warp::pass_barrier() {
  const Path path = waiting_.back();
  waiting_.clear();
  issue(path.at, path.lanes);
  add(ready_, {path.at + 1, path.lanes});
}

Mask Warp::votes(const Operand& predicate) const {
  const Lanes& values = read(predicate);
  Bits ayes = 0;
  for (Bits lane = 0; lane < kWarp; ++lane) ayes |= (values.of[lane] & 1) << lane;
  return predicate.negated ? ~ayes : ayes;
}

void Warp::blend(Lanes& __restrict into, const Lanes& __restrict values, Mask lanes) {
  for (Bits lane = 0; lane < kWarp; ++lane) {
    const Bits chosen = -(Bits{lanes} >> lane & 1);
    into.of[lane] = (values.of[lane] & chosen) | (into.of[lane] & ~chosen);
  }
}

void Warp::add(std::vector<Path>& paths, Path path) {
  if (!path.lanes) return;
  for (Path& other : paths) {
    if (other.at == path.at) return void(other.lanes |= path.lanes);
  }
  paths.push_back(path);
}

Path Warp::take_next_path() {
  const auto turn = [&](Path path) { return std::pair(!(path.lanes & leaders_), kernel_.code[path.at].rank); };
  const auto next = std::min_element(ready_.begin(), ready_.end(), [&](Path a, Path b) { return turn(a) < turn(b); });
  const Path taken = {next->at, next->lanes & leaders_ ? next->lanes & leaders_ : next->lanes};
  if (!(next->lanes &= ~taken.lanes)) ready_.erase(next);
  return taken;
}

// Returns false if other warps should have a turn.
bool Warp::run_stretch(Path path) {
  for (int at = path.at;; ++at) {
    const Instruction& instruction = kernel_.code[at];
    const Mask lanes = instruction.guard ? path.lanes & votes(*instruction.guard) : path.lanes;
    if (instruction.flow == Flow::onward) {
      issue(at, lanes);
      if (!instruction.yields && !kernel_.code[at + 1].may_join) continue;
      add(ready_, {at + 1, path.lanes});
      return !instruction.yields;
    }
    add(ready_, {at + 1, path.lanes & ~lanes});
    if (instruction.flow == Flow::branch) {
      issue(at, 0);
      add(ready_, {instruction.target, lanes});
      return true;
    }
    if (instruction.flow == Flow::exit) {
      issue(at, 0);
      alive_ &= ~lanes;
    } else {
      add(waiting_, {at, lanes});
    }
    release_complete_parties();
    return true;
  }
}

void Warp::release_complete_parties() {
  for (Path& path : waiting_) {
    const Mask lanes = kernel_.code[path.at].flow == Flow::meet_warp ? complete_parties(path) : 0;
    if (!lanes) continue;
    issue(path.at, lanes);
    add(ready_, {path.at + 1, lanes});
    path.lanes &= ~lanes;
    if (loose_) leaders_ = random_below(uint64_t{1} << kWarp);
  }
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), [](Path path) { return !path.lanes; }),
                 waiting_.end());
}

// The lanes of `path` whose member masks name no lane that is still to come.
Mask Warp::complete_parties(Path path) const {
  const Operand& party = kernel_.code[path.at].party;
  const Lanes& members = read(party);
  Mask complete = 0;
  for (Mask left = path.lanes; left;) {
    const int first = __builtin_ctz(left);
    const Mask named = members.of[first];
    if (!(named >> first & 1))
      fail(path.at, "thread " + std::to_string(first_thread_ + first) + " is not in its own mask");
    for (int lane : LanesOf{party.constant ? 0 : named & path.lanes}) {
      if (static_cast<Mask>(members.of[lane]) != named) fail(path.at, "lanes that meet give different masks");
    }
    if (!(named & alive_ & ~path.lanes)) complete |= named & path.lanes;
    left &= ~named;
  }
  return complete;
}

// An instruction takes its turn even if its guard leaves no lane.
inline void Warp::issue(int at, Mask lanes) {
  Instruction& instruction = kernel_.code[at];
  ++issued, ++instruction.issued;
  try {
    if (lanes) instruction.action(*this, lanes);
  } catch (const std::runtime_error& error) {
    fail(at, error.what());
  }
}

void Warp::fail(int at, const std::string& fault) const {
  throw std::runtime_error(fault + ", at " + kernel_.where(at));
}

}  // namespace ptx
