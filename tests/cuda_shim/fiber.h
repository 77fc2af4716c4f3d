// Switching between stacks in a few instructions. swapcontext would make a system call each time.
#pragma once

#include <cstdint>

namespace shim {

struct Fiber {
  void* stack;
  void* resume_at;
  void* frame;
};

// `entry` must never return.
inline Fiber new_fiber(char* stack_top, void (*entry)()) {
#ifdef __x86_64__
  stack_top -= sizeof(void*);  // where a call would have left its return address
#endif
  return {stack_top, reinterpret_cast<void*>(entry), nullptr};
}

// Every other register is declared clobbered, so the compiler saves those that it still needs.
inline void switch_fiber(Fiber* from, Fiber* to) {
#if defined(__x86_64__)
  asm volatile(
      "leaq 1f(%%rip), %%rax\n"
      "movq %%rsp, 0(%0)\n movq %%rax, 8(%0)\n movq %%rbp, 16(%0)\n"
      "movq 0(%1), %%rsp\n movq 16(%1), %%rbp\n jmpq *8(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "cc", "memory");
#elif defined(__aarch64__)
  register Fiber* x0 asm("x0") = from;
  register Fiber* x1 asm("x1") = to;
  asm volatile(
      "mov x2, sp\n adr x3, 1f\n stp x2, x3, [x0]\n str x29, [x0, 16]\n"
      "ldp x2, x3, [x1]\n ldr x29, [x1, 16]\n mov sp, x2\n br x3\n"
      "1:"
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", "x17", "x18",
        "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30", "v0", "v1", "v2", "v3", "v4", "v5",
        "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21",
        "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
#else
#error "the CUDA shim runs on x86-64 and AArch64"
#endif
}

}  // namespace shim
