// Uninitialised scratch arrays, and huge pages for large ones.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "core/portable.h"

namespace ssd::SSD_ISA {

// Fresh memory faults in page by page, which costs ten times more than writing it. Huge pages remove most of that.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage,
                  end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// How far ahead of a stream to fetch, to cover the latency of main memory.
constexpr int64_t kLookaheadBytes = 4096;

// Memory that will be read soon, in pieces `step` bytes apart. An integer, because it may lie past the tensor.
struct Lookahead {
  uintptr_t address;
  int64_t step;

  static Lookahead nowhere(const void* cached) { return {reinterpret_cast<uintptr_t>(cached), 0}; }
  SSD_SHARED void fetch(int64_t piece) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address + piece * step));
  }
};

// Aligned for vectors. kSlack more elements than asked for may be read and written, so loops need no ragged end.
template <class T>
class Buffer {
 public:
  static constexpr int64_t kSlack = sizeof(T) > 32 ? 1 : 32;

  Buffer() = default;
  explicit Buffer(int64_t count) { reserve(count); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(block_); }

  // Makes room for `count` elements, keeping the first `kept`.
  T* reserve(int64_t count, int64_t kept = 0) {
    if (count > capacity_) grow(count > 2 * capacity_ ? count : 2 * capacity_, kept);
    return data_;
  }

  T* zeros(int64_t count) { return static_cast<T*>(std::memset(reserve(count), 0, count * sizeof(T))); }
  operator T*() const { return data_; }

 protected:
  void start_in(T* storage, int64_t count) { data_ = storage, capacity_ = count - kSlack; }

 private:
  __attribute__((noinline)) void grow(int64_t count, int64_t kept) {
    constexpr uintptr_t kAlignment = 64;
    const size_t bytes = (count + kSlack) * sizeof(T) + kAlignment;
    void* block = std::malloc(bytes);  // several times faster than aligned_alloc on small sizes
    if (!block) throw std::bad_alloc();
    prefer_huge_pages(block, bytes);
    T* data = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block) + kAlignment - 1) / kAlignment * kAlignment);
    if (kept) std::memcpy(data, data_, kept * sizeof(T));
    std::free(std::exchange(block_, block));
    data_ = data, capacity_ = count;
  }

  void* block_ = nullptr;
  T* data_ = nullptr;
  int64_t capacity_ = -1;
};

// A Buffer that starts on the stack, for calls so small that malloc would show.
template <class T>
class StackBuffer : public Buffer<T> {
 public:
  StackBuffer() {
#ifndef __SANITIZE_ADDRESS__  // which can only see an overrun of a block of the exact size
    this->start_in(storage_, sizeof storage_ / sizeof(T));
#endif
  }
  explicit StackBuffer(int64_t count) : StackBuffer() { this->reserve(count); }

 private:
  alignas(64) T storage_[4096 / sizeof(T)];
};

}  // namespace ssd::SSD_ISA
