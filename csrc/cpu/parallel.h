// Threads, through the OpenMP runtime that torch has already started.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

namespace ssd::SSD_ISA {

// How many threads repay their start-up on work of about this length.
inline int threads_for(double nanoseconds, int available) {
  constexpr double kLeastShare = 8000;
  return static_cast<int>(std::clamp<double>(nanoseconds / kLeastShare, 1, available));
}

// Calls work(share, shares) once for each share, in parallel. Rethrows the exception of the lowest share that threw.
template <class Work>
void in_parallel(int shares, const Work& work) {
  if (shares <= 1) return work(0, 1);
  std::exception_ptr error;
  int failed_share = shares;
#pragma omp parallel for num_threads(shares) schedule(static, 1)
  for (int share = 0; share < shares; ++share) {
    try {
      work(share, shares);
    } catch (...) {
#pragma omp critical(ssd_failure)
      if (share < failed_share) failed_share = share, error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

// Calls work(begin, end) on equal parts of [0, count).
template <class Work>
void for_ranges(int64_t count, int threads, const Work& work) {
  in_parallel(std::min<int64_t>(threads, count),
              [&](int share, int shares) { work(count * share / shares, count * (share + 1) / shares); });
}

// Hands out items of uneven cost. Each thread calls make_worker() once, and then its result on the items that it takes.
template <class MakeWorker>
void for_items(int64_t count, int threads, const MakeWorker& make_worker) {
  if (count == 0) return;
  std::atomic<int64_t> next{0};
  in_parallel(std::min<int64_t>(threads, count), [&](int, int shares) {
    auto worker = make_worker();
    if (shares == 1) {
      for (int64_t item = 0; item < count; ++item) worker(item);
    } else {
      for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < count;) worker(item);
    }
  });
}

// A batch uses its threads across images, unless it has too few: then within each image.
struct ThreadSplit {
  int across, within;
  ThreadSplit(int64_t images, int threads)
      : across(2 * images > threads ? threads : 1), within(2 * images > threads ? 1 : threads) {}
};

}  // namespace ssd::SSD_ISA
