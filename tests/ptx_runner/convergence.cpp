// PTX does not say where lanes that have parted come together again. Here they do so as early as they can: the
// instructions are put in an order in which only loops go backwards, and a loop's body comes before its exits.
#include <algorithm>

#include "ptx_runner/kernel.h"

namespace ptx {
namespace {

std::vector<int> successors(const std::vector<Instruction>& code, int at) {
  std::vector<int> next;
  const Instruction& instruction = code[at];
  if (instruction.flow == Flow::branch) next.push_back(instruction.target);
  if (instruction.guard || (instruction.flow != Flow::branch && instruction.flow != Flow::exit)) next.push_back(at + 1);
  return next;
}

std::vector<int> reverse_postorder(const std::vector<Instruction>& code) {
  std::vector<int> order, stack = {0};
  std::vector<bool> seen(code.size());
  seen[0] = true;
  while (!stack.empty()) {
    const auto next = successors(code, stack.back());
    const auto unseen = std::find_if(next.begin(), next.end(), [&](int at) { return !seen[at]; });
    if (unseen == next.end()) {
      order.push_back(stack.back());
      stack.pop_back();
    } else {
      seen[*unseen] = true;
      stack.push_back(*unseen);
    }
  }
  return {order.rbegin(), order.rend()};
}

}  // namespace

void rank_for_convergence(std::vector<Instruction>& code) {
  std::vector<int> order = reverse_postorder(code), place(code.size());
  std::vector<std::vector<int>> predecessors(code.size());
  for (size_t i = 0; i < order.size(); ++i) {
    place[order[i]] = i;
    for (int next : successors(code, order[i])) predecessors[next].push_back(order[i]);
  }

  // An instruction's key is the places of the heads of the loops around it, outermost first, and then its own.
  std::vector<std::vector<int>> keys(code.size());
  for (int head : order) {
    for (std::vector<int> pending = predecessors[head]; !pending.empty();) {
      const int at = pending.back();
      pending.pop_back();
      if (place[at] <= place[head] || (!keys[at].empty() && keys[at].back() == place[head])) continue;
      keys[at].push_back(place[head]);
      pending.insert(pending.end(), predecessors[at].begin(), predecessors[at].end());
    }
    keys[head].push_back(place[head]);
  }
  std::sort(order.begin(), order.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  for (size_t i = 0; i < order.size(); ++i) code[order[i]].rank = i;
}

}  // namespace ptx
