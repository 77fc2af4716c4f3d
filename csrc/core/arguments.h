// A call's arguments, which each op's `read_NAME` fetches by the names that Python gave them.
#pragma once

#include <array>
#include <initializer_list>

#include "core/targets.h"
#include "core/view.h"

namespace ssd {

// Names are string literals. All tensors of a call must be on one device.
class Arguments {
 public:
  virtual bool has(const char* name) = 0;      // false for None
  virtual View tensor(const char* name) = 0;   // None gives a view of size 0 with null data
  virtual View indices(const char* name) = 0;  // likewise, copied to contiguous int64 if it is not that already
  virtual Targets targets(const char* boxes, const char* counts) = 0;  // `counts` is None for padded boxes
  virtual double number(const char* name) = 0;
  virtual std::array<double, 2> pair(const char* name) = 0;
  virtual int64_t integer(const char* name) = 0;
  virtual bool flag(const char* name) = 0;
  // The place of a string among `words`.
  virtual int choice(const char* name, std::initializer_list<const char*> words) = 0;

 protected:
  ~Arguments() = default;
};

}  // namespace ssd
