#include "ptx_runner/memory.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "ptx_runner/chance.h"

namespace ptx {
namespace {

constexpr unsigned kSectorBytes = 32;

Space space_of(uint64_t address) { return static_cast<Space>(address / window(Space::shared) % 4); }

[[noreturn]] void refuse(uint64_t address, unsigned bytes, unsigned thread, const std::string& fault) {
  constexpr const char* kSpaces[] = {"global", "shared", "local", "parameter"};
  std::ostringstream message;
  message << "thread " << thread << " touches " << bytes << " bytes of " << kSpaces[static_cast<int>(space_of(address))]
          << " memory at 0x" << std::hex << address - window(space_of(address)) << ", " << fault;
  throw std::runtime_error(message.str());
}

unsigned count_sectors(const Lanes& addresses, Mask lanes) {
  uint64_t seen[kWarp], *end = seen;
  for (int lane : LanesOf{lanes}) {
    const uint64_t sector = addresses.of[lane] / kSectorBytes;
    if (space_of(addresses.of[lane]) != Space::global || (end != seen && end[-1] == sector)) continue;
    if (std::find(seen, end, sector) == end) *end++ = sector;
  }
  return end - seen;
}

}  // namespace

Memory::Memory(std::vector<Region> given, const Kernel& kernel, unsigned threads, size_t dynamic_shared_bytes) {
  for (const auto& [space, offset, declared] : kernel.variables) {
    if (space == Space::param) continue;
    const size_t bytes = declared ? declared : dynamic_shared_bytes;
    const size_t per_thread = space == Space::local ? (bytes + 15) / 16 * 16 : 0;
    own_.emplace_back(per_thread ? per_thread * threads + 16 : bytes + 16);
    regions_.push_back({window(space) + offset, bytes, own_.back().data() + offset % 16, per_thread});
  }
  regions_.insert(regions_.end(), given.begin(), given.end());
}

void Memory::spoil() {
  for (auto& variable : own_) fill_with_junk(variable.data(), variable.size());
}

std::array<char*, kWarp> Memory::locate(const Lanes& addresses, Mask lanes, unsigned bytes, unsigned first_thread) {
  std::array<char*, kWarp> places;
  if (counts_sectors) sectors += count_sectors(addresses, lanes);
  while (lanes) {  // once, unless the lanes are in different regions
    const int first = __builtin_ctz(lanes);
    const Region region = find(addresses.of[first], bytes, first_thread + first);
    uint64_t served = 0;
    for (uint64_t lane = 0; lane < kWarp; ++lane) {
      const uint64_t offset = addresses.of[lane] - region.address;
      served |= uint64_t{offset <= region.bytes - bytes && (addresses.of[lane] & (bytes - 1)) == 0} << lane;
      const uint64_t place =
          reinterpret_cast<uint64_t>(region.host) + offset + (first_thread + lane) * region.bytes_per_thread;
      if (lanes >> lane & 1) places[lane] = reinterpret_cast<char*>(place);
    }
    lanes &= ~served;
  }
  return places;
}

const Region& Memory::find(uint64_t address, unsigned bytes, unsigned thread) const {
  if (address % bytes != 0) refuse(address, bytes, thread, "which is misaligned");
  for (const Region& region : regions_) {
    if (region.holds(address, bytes)) return region;
  }
  const auto distance = [&](const Region& region) {
    return std::min(region.address - address, address + bytes - region.address - region.bytes);
  };
  const auto nearest = std::min_element(regions_.begin(), regions_.end(),
                                        [&](const Region& a, const Region& b) { return distance(a) < distance(b); });
  if (nearest == regions_.end()) refuse(address, bytes, thread, "which is out of bounds");
  refuse(address, bytes, thread,
         "which is out of bounds: at byte " + std::to_string(static_cast<int64_t>(address - nearest->address)) +
             " of an array of " + std::to_string(nearest->bytes));
}

}  // namespace ptx
