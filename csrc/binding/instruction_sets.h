// Chooses the CPU kernels that this machine can run.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/kernels.h"

namespace ssd {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Fastest first. The features are those that CMakeLists.txt enables. Every CPU that has them also has F16C.
inline std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef SSD_WITH_X86
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512::kernels});
  }
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"baseline", &baseline::kernels});
#ifdef SSD_WITH_PTX_RUNNER
  sets.push_back({"ptx", &cuda::kernels});
#endif
  return sets;
}

// The fastest, unless SSD_EXT_ISA names another.
inline InstructionSet chosen_instruction_set() {
  const char* wanted = std::getenv("SSD_EXT_ISA");
  std::string names;
  for (const InstructionSet& set : usable_instruction_sets()) {
    if (!wanted || !*wanted || set.name == wanted) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("SSD_EXT_ISA is '" + std::string(wanted) + "', but this machine has: " + names);
}

}  // namespace ssd
