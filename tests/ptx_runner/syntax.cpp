#include "ptx_runner/syntax.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

namespace ptx::syntax {
namespace {

// Words, quoted strings and single marks, without comments.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  std::string_view peek() const { return token_; }
  std::string word() { return std::string(next()); }
  int64_t number() { return accept("-") ? -number() : std::stoull(word(), nullptr, 0); }

  bool accept(std::string_view wanted) { return token_ == wanted && (next(), true); }

  void expect(std::string_view wanted) {
    if (!accept(wanted)) throw std::runtime_error("expected " + std::string(wanted) + " in PTX, but found " + word());
  }

  void skip_past(std::string_view last) {
    while (!token_.empty() && token_ != last) next();
    expect(last);
  }

  std::string_view next() {
    const std::string_view previous = token_;
    while (!rest_.empty() && (std::isspace(rest_[0]) || rest_.substr(0, 2) == "//")) {
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    token_ = rest_.substr(0, token_length());
    rest_.remove_prefix(token_.size());
    if (previous.data() && previous.empty()) throw std::runtime_error("the PTX ends too early");
    return previous;
  }

 private:
  size_t token_length() const {
    if (rest_.substr(0, 1) == "\"") return rest_.find('"', 1) + 1;
    size_t length = 0;
    while (length < rest_.size()) {
      const char mark = rest_[length];
      if (std::isalnum(mark) || mark == '_' || mark == '$' || mark == '%' || mark == '.') {
        length += 1;
      } else if (rest_.substr(length, 2) == "::") {
        length += 2;
      } else {
        break;
      }
    }
    return std::max<size_t>(length, 1);
  }

  std::string_view rest_, token_;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {}

  // Passes over what no kernel can use here, such as functions and global variables. Their use is then an error.
  Module module() {
    while (!tokens_.peek().empty()) {
      if (tokens_.accept(".entry")) {
        entry(module_.entries[tokens_.word()]);
      } else if (tokens_.peek() == ".shared") {
        module_.variables.push_back(variable());
      } else if (tokens_.accept(".file")) {
        const int number = tokens_.number();
        const std::string path = tokens_.word();
        const size_t start = path.find_last_of("/\"", path.size() - 2) + 1;
        module_.files[number] = path.substr(start, path.size() - 1 - start);
      } else {
        tokens_.next();
      }
    }
    return std::move(module_);
  }

 private:
  void entry(Entry& entry) {
    tokens_.expect("(");
    for (; !tokens_.accept(")"); tokens_.accept(",")) entry.variables.push_back(variable());
    while (!tokens_.accept("{")) {
      if (tokens_.next() != ".maxntid") continue;
      entry.most_threads = tokens_.number();
      while (tokens_.accept(",")) entry.most_threads *= tokens_.number();
    }
    for (scopes_.emplace_back(); !scopes_.empty();) {  // inline assembly has braces of its own
      if (tokens_.accept("{")) {
        scopes_.emplace_back();
      } else if (tokens_.accept("}")) {
        scopes_.pop_back();
      } else if (tokens_.peek() == ".shared" || tokens_.peek() == ".local") {
        entry.variables.push_back(variable());
      } else if (tokens_.peek().substr(0, 4) == ".reg") {
        registers(entry);
      } else if (tokens_.accept(".loc")) {
        position();
      } else if (tokens_.accept(".pragma") || tokens_.accept(".param")) {
        tokens_.skip_past(";");
      } else if (!tokens_.accept(";")) {
        statement_or_label(entry);
      }
    }
  }

  // `.reg .TYPE a, b;` or `.reg .TYPE %r<COUNT>;`. An inner register hides an outer one, so it gets a name of its own.
  void registers(Entry& entry) {
    while (tokens_.peek().substr(0, 1) == ".") tokens_.next();
    for (; !tokens_.accept(";"); tokens_.accept(",")) {
      const std::string name = tokens_.word(), scope = scopes_.size() > 1 ? "@" + std::to_string(scopes_.size()) : "";
      const auto declare = [&](const std::string& written) {
        entry.registers.insert(written + scope);
        if (!scope.empty()) scopes_.back()[written] = written + scope;
      };
      if (tokens_.accept("<")) {
        for (int i = tokens_.number(); i-- > 0;) declare(name + std::to_string(i));
        tokens_.expect(">");
      } else {
        declare(name);
      }
    }
  }

  std::string name() {
    const std::string written = tokens_.word();
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->count(written)) return scope->at(written);
    }
    return written;
  }

  Variable variable() {
    Variable variable{tokens_.word().substr(1), "", 0, 0};
    while (tokens_.peek().substr(0, 1) == ".") {
      const std::string word = tokens_.word();
      if (word == ".align") {
        variable.alignment = tokens_.number();
      } else if (std::isdigit(word.back())) {
        variable.bytes = std::stoi(word.substr(2)) / 8;
      }
    }
    variable.alignment = std::max(variable.alignment, variable.bytes);
    variable.name = tokens_.word();
    if (tokens_.accept("[")) {
      variable.bytes *= tokens_.peek() == "]" ? 0 : tokens_.number();
      tokens_.expect("]");
    }
    return variable;
  }

  // `.loc FILE LINE COLUMN`, perhaps with `, function_name LABEL, inlined_at FILE LINE COLUMN`.
  void position() {
    const auto place = [&] { return Place{tokens_.number(), tokens_.number(), tokens_.number()}; };
    const Place here = place();
    int inlined_at = -1;
    if (tokens_.accept(",")) {
      tokens_.skip_past("inlined_at");
      if (const auto caller = latest_.find(place()); caller != latest_.end()) inlined_at = caller->second;
    }
    latest_[here] = module_.positions.size();
    module_.positions.push_back({static_cast<int>(here[0]), static_cast<int>(here[1]), inlined_at});
  }

  void statement_or_label(Entry& entry) {
    Statement statement{{}, "", {}, static_cast<int>(module_.positions.size()) - 1};
    if (tokens_.accept("@")) statement.guard = operand();
    statement.opcode = tokens_.word();
    if (tokens_.accept(":")) {
      if (entry.labels.emplace(statement.opcode, entry.statements.size()).second) return;
      throw std::runtime_error("the label " + statement.opcode + " is defined twice");
    }
    for (; !tokens_.accept(";"); tokens_.accept(",")) statement.operands.push_back(operand());
    entry.statements.push_back(std::move(statement));
  }

  Operand operand() {
    Operand result;
    if (tokens_.accept("{")) {
      for (; !tokens_.accept("}"); tokens_.accept(",")) result.parts.push_back(operand());
    } else if (tokens_.accept("[")) {
      result.name = name();
      if (tokens_.accept("+")) result.offset = tokens_.number();
      tokens_.expect("]");
    } else {
      result.negated = tokens_.accept("!");
      result.name = tokens_.accept("-") ? "-" + tokens_.word() : name();
      if (tokens_.accept("|")) return {"", false, 0, {result, operand()}};
    }
    return result;
  }

  using Place = std::array<int64_t, 3>;

  Tokens tokens_;
  Module module_;
  std::map<Place, int> latest_;
  std::vector<std::map<std::string, std::string>> scopes_;
};

}  // namespace

std::string Module::describe(int position) const {
  if (position < 0) return "?";
  const auto [file, line, inlined_at] = positions[position];
  return (inlined_at < 0 ? "" : describe(inlined_at) + " > ") + files.at(file) + ":" + std::to_string(line);
}

Module parse(std::string_view text) { return Parser(text).module(); }

}  // namespace ptx::syntax
