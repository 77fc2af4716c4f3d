// PTX text as a tree. Nothing here knows what an instruction means.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace ptx::syntax {

// `name`, `!name`, `[name+offset]`, or the parts of `{a, b}` or `a|b`. A number is a name too.
struct Operand {
  std::string name;
  bool negated = false;
  int64_t offset = 0;
  std::vector<Operand> parts;
};

struct Statement {
  Operand guard;  // has no name if the statement always runs
  std::string opcode;
  std::vector<Operand> operands;
  int position;  // in Module::positions, or -1
};

struct Variable {
  std::string space, name;
  size_t alignment, bytes;  // no bytes: shared memory that the launch sizes
};

struct Entry {
  std::vector<Variable> variables;  // the parameters come first
  std::unordered_set<std::string> registers;
  std::vector<Statement> statements;
  std::map<std::string, int> labels;
  unsigned most_threads = 1024;
};

struct Position {
  int file, line;
  int inlined_at;  // another position, or -1
};

struct Module {
  std::map<std::string, Entry> entries;
  std::vector<Variable> variables;
  std::map<int, std::string> files;
  std::vector<Position> positions;

  // As in "nms.cu:48 > sort.h:23": from the kernel's own line to the innermost inlined one.
  std::string describe(int position) const;
};

Module parse(std::string_view text);

}  // namespace ptx::syntax
