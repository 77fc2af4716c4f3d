// Stands in for the CUDA runtime, so that nvcc's own host code links against the runner.
#include <cuda_runtime_api.h>

#include <list>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "ptx_runner/chance.h"
#include "ptx_runner/device.h"
#include "ptx_runner/grid.h"

namespace ptx {
namespace {

// The tensors are on a device that is not the current one, so a call has to switch to it.
constexpr int kTensorsDevice = 0, kOtherDevice = 1;
constexpr size_t kMostSharedBytes = 48 * 1024, kMostParameterBytes = 4096;

// One .cu file. Its PTX is parsed, and each kernel decoded, on first use.
struct Binary {
  std::string_view text;
  std::optional<syntax::Module> module;
};

struct Function {
  Binary* binary;
  std::string symbol;
  std::optional<Kernel> kernel;

  Kernel& decoded() {
    if (!binary->module) binary->module = syntax::parse(binary->text);
    if (!kernel) kernel.emplace(*binary->module, symbol);
    return *kernel;
  }
};

struct Device {
  std::mutex one_at_a_time;
  std::list<Binary> binaries;
  std::map<const void*, Function> functions;
  bool counting = false;
  std::ostringstream log;  // while counting: a line of JSON for each launch and wait
};

Device& device() {  // files register before this one's globals are made
  static Device instance;
  return instance;
}

thread_local struct {
  int visits = 0, current_device = kOtherDevice;
  std::vector<Region> admitted;
  std::vector<std::pair<void*, std::string>> copies;  // these reach the host at the next wait
  std::string error;
} host;

void require(bool condition, const std::string& fault) {
  if (!condition) throw std::runtime_error(fault);
}

void require_admitted(const void* memory, size_t bytes) {
  for (const Region& region : host.admitted) {
    if (region.holds(reinterpret_cast<uint64_t>(memory), bytes)) return;
  }
  require(bytes == 0, "a copy is out of bounds");
}

// Does the work at once, and reports a fault as CUDA would.
template <class Work>
cudaError_t on_stream(cudaStream_t given, Work work) try {
  const std::lock_guard lock(device().one_at_a_time);
  require(given == stream(), "work was put on another stream than the call's");
  require(host.current_device == kTensorsDevice, "the tensors' device is not the current one");
  work();
  return cudaSuccess;
} catch (const std::exception& error) {
  host.error = error.what();
  return cudaErrorLaunchFailure;
}

void check_limits(const Kernel& kernel, const Launch& launch) {
  const auto bytes_in = [&](Space space) {
    size_t bytes = 0;
    for (const Variable& variable : kernel.variables) bytes += variable.space == space ? variable.bytes : 0;
    return bytes;
  };
  require(launch.block_count() > 0 && launch.block_count() <= INT32_MAX && launch.blocks[1] <= UINT16_MAX &&
              launch.blocks[2] <= UINT16_MAX && launch.thread_count() > 0 &&
              launch.thread_count() <= kernel.most_threads,
          kernel.name + " cannot have " + std::to_string(launch.block_count()) + " blocks of " +
              std::to_string(launch.thread_count()) + " threads");
  require(bytes_in(Space::shared) + launch.dynamic_shared_bytes <= kMostSharedBytes,
          kernel.name + " has over 48 KB of shared memory");
  require(bytes_in(Space::param) <= kMostParameterBytes, kernel.name + " has over 4 KB of parameters");
}

void log_launch(const Kernel& kernel, const Launch& launch, const Counts& counts) {
  std::map<int, uint64_t> by_position;
  for (const Instruction& instruction : kernel.code) {
    if (instruction.issued) by_position[instruction.position] += instruction.issued;
  }
  std::map<std::string, uint64_t> by_line;
  for (const auto& [position, issued] : by_position) by_line[kernel.module.describe(position)] += issued;
  auto& log = device().log;
  log << R"({"kernel": ")" << kernel.name << R"(", "blocks": )" << launch.block_count() << R"(, "threads": )"
      << launch.thread_count() << R"(, "instructions": )" << counts.instructions << R"(, "block_instructions": )"
      << counts.block_instructions << R"(, "chain": )" << counts.chain << R"(, "barriers": )" << counts.barriers
      << R"(, "sectors": )" << counts.sectors << R"(, "lines": {)";
  const char* separator = "";
  for (const auto& [line, issued] : by_line) log << std::exchange(separator, ", ") << '"' << line << "\": " << issued;
  log << "}}\n";
}

cudaError_t launch(const void* function, dim3 blocks, dim3 threads, void** parameters, size_t shared, cudaStream_t on) {
  return on_stream(on, [&] {
    Kernel& kernel = device().functions.at(function).decoded();
    const Launch launch = {{blocks.x, blocks.y, blocks.z},
                           {threads.x, threads.y, threads.z},
                           shared,
                           parameters,
                           host.admitted,
                           device().counting};
    check_limits(kernel, launch);
    for (Instruction& instruction : kernel.code) instruction.issued = 0;
    const Counts counts = run_grid(kernel, launch);
    if (launch.counting) log_launch(kernel, launch, counts);
  });
}

// nvcc passes a wrapper around a fat binary, which is built to hold nothing but uncompressed PTX.
std::string_view ptx_in(const void* wrapper) {
  struct Header {
    uint32_t magic;
    uint16_t version, own_bytes;
    uint64_t bytes;
  };
  const Header* header = static_cast<const Header* const*>(wrapper)[1];
  std::string_view text(reinterpret_cast<const char*>(header) + header->own_bytes, header->bytes);
  text.remove_prefix(std::min(text.find(".version"), text.size()));
  return text.substr(0, text.find('\0'));
}

}  // namespace

void* stream() { return &device(); }

Visit::Visit() { ++host.visits; }

Visit::~Visit() {
  if (--host.visits == 0) host.admitted.clear(), host.copies.clear();
}

void admit(const ssd::View& tensor) {
  if (tensor.size[0] == 0 || tensor.size[1] == 0 || tensor.size[2] == 0) return;
  const uint64_t elements = tensor.offset(tensor.size[0] - 1, tensor.size[1] - 1, tensor.size[2] - 1) + 1;
  host.admitted.push_back(
      {reinterpret_cast<uint64_t>(tensor.data), elements * element_size(tensor.dtype), tensor.as<char>()});
}

void admit_scratch(void* memory, size_t bytes) {
  const std::lock_guard lock(device().one_at_a_time);
  fill_with_junk(memory, bytes);
  host.admitted.push_back({reinterpret_cast<uint64_t>(memory), bytes, static_cast<char*>(memory)});
}

}  // namespace ptx

using namespace ptx;

extern "C" {

// For benchmarks/counting.py.

__attribute__((visibility("default"))) void ptx_start_counting() {
  device().counting = true;
  device().log.str("");
  random_state = first_seed();
}

__attribute__((visibility("default"))) const char* ptx_stop_counting() {
  static std::string log;
  device().counting = false;
  return (log = device().log.str()).c_str();
}

// What our host code calls.

cudaError_t cudaGetDevice(int* index) { return *index = host.current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return host.current_device = index, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return host.error.c_str(); }

cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads, void** parameters, size_t shared,
                             cudaStream_t on) {
  return launch(function, blocks, threads, parameters, shared, on);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t on) {
  return on_stream(on, [&] {
    require(kind == cudaMemcpyDeviceToHost, "only copies to the host are known");
    require_admitted(from, bytes);
    host.copies.emplace_back(to, std::string(static_cast<const char*>(from), bytes));
    fill_with_junk(to, bytes);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t on) {
  return on_stream(on, [&] {
    for (const auto& [to, bytes] : std::exchange(host.copies, {})) bytes.copy(static_cast<char*>(to), bytes.size());
    if (device().counting) device().log << "\"wait\"\n";
  });
}

// What the code that nvcc generates calls when the module loads.

void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(&device().binaries.emplace_back(Binary{ptx_in(wrapper), {}}));
}

void __cudaRegisterFunction(void** binary, const char* function, char*, const char* symbol, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {
  device().functions.emplace(function, Function{reinterpret_cast<Binary*>(binary), symbol, {}});
}

void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

// Each kernel has a stub for `<<<...>>>` that needs these to link. `Gpu::launch` does not go through it.

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { std::abort(); }
cudaError_t __cudaGetKernel(void**, const void*) { std::abort(); }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { std::abort(); }

}  // extern "C"
