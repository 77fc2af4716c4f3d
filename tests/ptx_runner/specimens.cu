// Small kernels for test_runner.py, most of them faulty. Each works on an array of integers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <map>

#include "cuda/platform.h"

namespace {

using ssd::cuda::shared;
constexpr unsigned kAll = 0xffffffff;

struct Words {
  int of[64];
};

__global__ void overrun(int* data, int*) { data[threadIdx.x + 1] = 0; }
__global__ void overrun_scratch(int*, int* scratch) { scratch[threadIdx.x + 1] = 0; }
__global__ void overrun_shared(int* data, int*) {
  shared<Words>().of[threadIdx.x + 1] = 0;
  data[0] = shared<Words>().of[data[0]];
}
__global__ void misalign(int* data, int*) { *reinterpret_cast<int4*>(data + 1) = {}; }
__global__ void unknown(int* data, int*) {
  if (data[0]) asm volatile("pmevent 1;");
}
__global__ void unknown_modifier(int* data, int*) { asm("add.sat.s32 %0, %0, 1;" : "+r"(data[0])); }
__global__ void __launch_bounds__(32) narrow(int*, int*) {}

__global__ void return_early(int* data, int*) {
  if (threadIdx.x == 40) return;
  __syncthreads();
  data[threadIdx.x] = 0;
}
__global__ void two_barriers(int* data, int*) {
  if (threadIdx.x < 32) {
    data[0] = __syncthreads_count(1);
  } else {
    __syncthreads();
  }
}
__global__ void miss_a_vote(int* data, int*) {
  if (threadIdx.x > 0) data[0] = __ballot_sync(kAll, 1);
  __syncthreads();
}
__global__ void wrong_mask(int* data, int*) { data[0] = __ballot_sync(0xffff, 1); }

// These give the same result every time only if the runner is too kind.

__global__ void read_shared(int* data, int*) {
  if (data[0]) shared<Words>().of[threadIdx.x] = 0;
  data[threadIdx.x] = shared<Words>().of[1];
}
__global__ void read_scratch(int* data, int* scratch) { data[threadIdx.x] = scratch[threadIdx.x]; }
template <int kDistance>
__global__ void skip_sync(int* data, int*) {
  volatile int* words = data;
  words[threadIdx.x] = words[threadIdx.x ^ kDistance] + 1;
}
__global__ void queue_blocks(int* data, int*) {
  if (threadIdx.x == 0) data[1 + atomicAdd(data, 1)] = blockIdx.x;
}
__global__ void race_blocks(int* data, int*) {
  volatile int* total = data;
  if (threadIdx.x == 0) *total = *total + 1;
}

// These are right.

__global__ void use_cub(int* data, int*) {
  using Sort = cub::BlockRadixSort<int, 64, 1>;
  using Scan = cub::BlockScan<int, 64>;
  using Reduce = cub::BlockReduce<int, 64>;
  int key[] = {data[threadIdx.x]}, before;
  Sort(shared<Sort::TempStorage>()).Sort(key);
  Scan(shared<Scan::TempStorage>()).ExclusiveSum(key[0], before);
  const int total = Reduce(shared<Reduce::TempStorage>()).Sum(key[0]);
  data[threadIdx.x] = threadIdx.x == 0 ? total : before;
}

// Odd and even lanes meet apart.
__global__ void meet_in_halves(int* data, int*) {
  const unsigned half = 0x55555555u << threadIdx.x % 2, value = data[threadIdx.x];
  data[threadIdx.x] = __match_any_sync(half, value) ^ __ballot_sync(half, value > 1) ^ __shfl_xor_sync(half, value, 2);
}

// Each thread turns the first two of its 16 words into all 16.
__global__ void calculate(int* data, int*) {
  int* out = data + 16 * threadIdx.x;
  const int a = out[0], b = out[1];
  const float x = __int_as_float(a), y = __int_as_float(b);
  *out++ = __popc(a);
  *out++ = __clz(a);
  *out++ = __brev(a);
  *out++ = __mulhi(a, b);
  *out++ = b > 0 ? a / b : 0;
  *out++ = a >> (b & 31);
  *out++ = __funnelshift_r(a, b, 7);
  *out++ = __byte_perm(a, b, 0x0527);
  *out++ = (__int128_t{a} * (int64_t{b} << 31) + (__int128_t{b} << 40)) >> 70;
  *out++ = __float2int_rd(x);
  *out++ = __half_as_ushort(x);
  *out++ = __bfloat16_as_ushort(x);
  *out++ = __float_as_int(fminf(x, y));
  *out++ = __float_as_int(x / y);
  *out++ = __float_as_int(a);
  *out++ = __float_as_int(expf(x));
}

// A lane goes round the loop as often as its word says, and then all wait for each other.
__global__ void loop(int* data, int*) {
  const int rounds = data[threadIdx.x];
#pragma unroll 1
  for (int i = 0; i < rounds; ++i) {
    if (threadIdx.x % 2) {
      asm volatile(".reg .b32 odd; mov.b32 odd, 0; mov.b32 odd, 1; mov.b32 odd, 2;");
    } else {
      asm volatile(".reg .b32 even; mov.b32 even, 0; mov.b32 even, 1; mov.b32 even, 2;");
    }
  }
  __syncthreads();
}

#define SPECIMEN(kernel) {#kernel, kernel}
const std::map<std::string, void (*)(int*, int*)> kSpecimens = {
    SPECIMEN(overrun),      SPECIMEN(overrun_scratch),  SPECIMEN(overrun_shared), SPECIMEN(misalign),
    SPECIMEN(unknown),      SPECIMEN(unknown_modifier), SPECIMEN(narrow),         SPECIMEN(return_early),
    SPECIMEN(two_barriers), SPECIMEN(miss_a_vote),      SPECIMEN(wrong_mask),     SPECIMEN(read_shared),
    SPECIMEN(read_scratch), SPECIMEN(skip_sync<1>),     SPECIMEN(skip_sync<32>),  SPECIMEN(queue_blocks),
    SPECIMEN(race_blocks),  SPECIMEN(use_cub),          SPECIMEN(meet_in_halves), SPECIMEN(calculate),
    SPECIMEN(loop)};

struct Context final : ssd::Context {
  alignas(64) char memory[1024];
  void* scratch(size_t) override { return memory; }
};

}  // namespace

// Returns the error, or "".
extern "C" __attribute__((visibility("default"))) const char* run_specimen(const char* name, int* data, int count,
                                                                           int blocks, int threads, int device,
                                                                           bool own_stream) try {
  const ptx::Visit visit;
  ptx::admit({data, ssd::Dtype::int32, {1, 1, count}, {0, 0, 1}});
  Context context;
  context.device = device, context.stream = own_stream ? ptx::stream() : nullptr;
  ssd::cuda::Gpu gpu(context);
  int *scratch, *neighbour;
  gpu.allocate([&](auto take) { take(scratch, 64), take(neighbour, 64); });
  gpu.launch(kSpecimens.at(name), blocks, threads, data, scratch);
  gpu.read(data);
  return "";
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}
