// Gives each image a team of blocks, for work that usually needs only one. The leader starts alone, and then either
// dismisses its helpers or calls them in. The last member to finish its share combines the results.
//
// Blocks take their roles in the order in which they start, leaders first, and only helpers wait. So a block only ever
// waits for one that is running or done, however few of them fit on the GPU.
#pragma once

#include "cuda/grid.h"

namespace ssd::cuda {

struct Member {
  int image;
  int rank;  // 0 for the leader
};

struct Teams {
  enum Call : int { none_yet, dismissed, called_in };
  struct State {
    Call call;
    int finished;
  };

  int images, size;
  int* started;
  State* states;

  template <class Take>
  void allocate(Take take) {
    take(started, 1);
    take(states, size > 1 ? images : 0);
  }

  // For any one thread, in an earlier launch.
  SSD_DEVICE void clear(int image) const {
    if (size > 1) states[image] = {};
    if (image == 0) *started = 0;
  }

  // The whole block calls each of the rest. A dismissed helper gets a rank of -1.
  SSD_DEVICE const Member& join() const {
    auto& member = shared<Member>();
    if (thread_index() == 0) {
      const unsigned ticket = size > 1 ? atomicAdd(started, 1) : blockIdx.x;
      member = {static_cast<int>(ticket % images), static_cast<int>(ticket / images)};
      if (ticket >= images && await_call(ticket % images) == dismissed) member.rank = -1;
    }
    __syncthreads();
    return member;
  }

  // For the leader, after a barrier.
  SSD_DEVICE void announce(int image, Call call) const {
    if (thread_index() > 0) return;
    __threadfence();
    static_cast<volatile Call&>(states[image].call) = call;
  }

  // Tells whether this member is the last. It can then read what the others wrote.
  SSD_DEVICE bool finish(int image) const {
    __syncthreads();
    bool is_last = false;
    if (thread_index() == 0) {
      __threadfence();
      is_last = atomicAdd(&states[image].finished, 1) == size - 1;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

 private:
  SSD_DEVICE Call await_call(int image) const {
    constexpr int kNanosecondsBetweenPolls = 200;
    Call call;
    while ((call = static_cast<const volatile Call&>(states[image].call)) == none_yet) {
      __nanosleep(kNanosecondsBetweenPolls);
    }
    __threadfence();
    return call;
  }
};

}  // namespace ssd::cuda
