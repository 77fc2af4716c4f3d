// Everything that a GPU leaves open is drawn from one seeded sequence, so a failure repeats.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace ptx {

inline uint64_t first_seed() {
  const char* text = std::getenv("SSD_EXT_PTX_SEED");
  return text ? std::strtoull(text, nullptr, 10) : 0;
}

inline uint64_t random_state = first_seed();

// `limit` is at most 2^32.
inline uint32_t random_below(uint64_t limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}

inline void fill_with_junk(void* memory, size_t bytes) {
  // NaN or -1; zero; a huge float or integer; a negative one; a tiny one.
  constexpr unsigned char kPatterns[] = {0xff, 0xff, 0x00, 0x7e, 0x7e, 0xc5, 0x01};
  if (bytes > 0) std::memset(memory, kPatterns[random_below(sizeof kPatterns)], bytes);
}

}  // namespace ptx
