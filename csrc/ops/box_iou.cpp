// A thread lays out a stretch of b in vectors, short enough for its cache, and broadcasts boxes of a against it.
#include "ops/box_iou.h"

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {
namespace {

// Rows `begin` to `end` of the result, for the stretch of b that is in `tiles`.
template <class T>
void iou_rows(const Matrix<T>& a, int64_t begin, int64_t end, const MeasuredBox<Vec<T>>* tiles, int64_t count, T* out,
              int64_t columns) {
  const int64_t whole = count / kLanes<T>, rest = count % kLanes<T>;
  // A row's last vector may spill into the rows that this thread writes next.
  const int64_t spill_end = count == columns ? end - divide_up(kLanes<T>, columns) : begin;
  // Where this thread writes soon. The rest of a long row is another thread's, and fetching it would slow that one.
  const int64_t ahead = count == columns ? 2048 : columns * sizeof(T);
  for (int64_t first = begin; first < end; first += kLanes<T>) {
    const MeasuredBox<Vec<T>> boxes = measure(a.boxes(first));
    for (int64_t row = first, last = min(first + kLanes<T>, end); row < last; ++row) {
      const MeasuredBox<Vec<T>> box = splat_box(box_in_lane(boxes, row - first));
      T* target = out + row * columns;
      const Lookahead next = {reinterpret_cast<uintptr_t>(target) + (row + 1 < end) * ahead, SSD_VECTOR_BYTES};
#pragma GCC unroll 4
      for (int64_t tile = 0; tile < whole; ++tile)
        next.fetch(tile), store(target + tile * kLanes<T>, iou(box, tiles[tile]));
      if (rest) store_first(target + whole * kLanes<T>, iou(box, tiles[whole]), row < spill_end ? kLanes<T> : rest);
    }
  }
}

template <class T>
void box_iou_in(const BoxIouArgs& args, int threads) {
  constexpr int64_t kTiles = 8192 / SSD_VECTOR_BYTES, kStretch = kTiles * kLanes<T>;
  const int64_t images = args.out.size[0], rows = args.out.size[1], columns = args.out.size[2];
  if (images == 0 || rows == 0 || columns == 0) return;
  const int64_t stretches = divide_up(columns, kStretch);
  const int64_t stretch = divide_up(divide_up(columns, stretches), kLanes<T>) * kLanes<T>;
  prefer_huge_pages(args.out.data, images * rows * columns * sizeof(T));
  threads = threads_for(images * rows * (2 + columns * 0.1), threads);
  for_ranges(images * stretches * rows, threads, [&](int64_t begin, int64_t end) {
    MeasuredBox<Vec<T>> tiles[kTiles];
    while (begin < end) {
      const int64_t image = begin / rows / stretches, first = begin / rows % stretches * stretch;
      const int64_t count = min(stretch, columns - first), row = begin % rows, row_count = min(rows - row, end - begin);
      const Matrix<T> a(args.a, image), b(args.b, image);
      for (int64_t i = 0; i < count; i += kLanes<T>) tiles[i / kLanes<T>] = measure(b.boxes(first + i));
      iou_rows(a, row, row + row_count, tiles, count, args.out.as<T>() + image * rows * columns + first, columns);
      begin += row_count;
    }
  });
}

}  // namespace

void box_iou(const BoxIouArgs& args, Context& context) {
  (any_float64(args.out) ? box_iou_in<double> : box_iou_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
