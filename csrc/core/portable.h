// Marks the small functions that host, SIMD and device code share.
#pragma once

// Always inlined, so that no copy compiled for a wide instruction set is left for the linker to pick.
#ifdef __CUDACC__
#define SSD_SHARED __host__ __device__ __forceinline__
#else
#define SSD_SHARED inline __attribute__((always_inline))
#endif
