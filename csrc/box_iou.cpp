// One side is laid out in vectors, and each box of the other side is broadcast against it.
#include "box_iou.h"

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {
namespace {

// Vectors run along b, and so along the rows of the result. A thread owns a stretch of b short enough for its cache.
template <class T>
void iou_along_rows(const Matrix<T>& a, const Matrix<T>& b, T* out, int threads) {
  constexpr int64_t kTiles = 256, kStretch = kTiles * kLanes<T>;
  const int64_t rows = a.rows(), columns = b.rows();
  for_ranges(divide_up(columns, kStretch) * rows, threads, [&](int64_t begin, int64_t end) {
    MeasuredBox<Vec<T>> tiles[kTiles];
    while (begin < end) {
      const int64_t first = begin / rows * kStretch, count = min(kStretch, columns - first);
      for (int64_t i = 0; i < count; i += kLanes<T>) tiles[i / kLanes<T>] = measure(b.boxes(first + i));
      for (int64_t row = begin % rows; row < rows && begin < end; ++row, ++begin) {
        const MeasuredBox<Vec<T>> box = splat_box(measure(a.box(row)));
        T* target = out + row * columns + first;
        const int64_t whole = count / kLanes<T>, rest = count % kLanes<T>;
        for (int64_t tile = 0; tile < whole; ++tile) store(target + tile * kLanes<T>, iou(box, tiles[tile]));
        if (rest) store_first(target + whole * kLanes<T>, iou(box, tiles[whole]), rest);
      }
    }
  });
}

// For a b too short to fill vectors: they run along a instead.
template <class T>
void iou_along_columns(const Matrix<T>& a, const Matrix<T>& b, T* out, int threads) {
  const int64_t columns = b.rows();
  MeasuredBox<T> others[kLanes<T>];
  for (int64_t column = 0; column < columns; ++column) others[column] = measure(b.box(column));
  for_ranges(divide_up(a.rows(), kLanes<T>), threads, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes<T>; first < end * kLanes<T>; first += kLanes<T>) {
      const MeasuredBox<Vec<T>> tile = measure(a.boxes(first));
      const int count = min<int64_t>(kLanes<T>, a.rows() - first);
      for (int64_t column = 0; column < columns; ++column) {
        const Vec<T> overlap = iou(tile, splat_box(others[column]));
        for (int lane = 0; lane < count; ++lane) out[(first + lane) * columns + column] = overlap[lane];
      }
    }
  });
}

template <class T>
void box_iou_in(const BoxIouArgs& args, int threads) {
  const Matrix<T> a(args.a, 0), b(args.b, 0);
  const int64_t pairs = a.rows() * b.rows();
  if (pairs == 0) return;
  prefer_huge_pages(args.out.data, pairs * sizeof(T));
  threads = threads_for(pairs * 0.15 + a.rows() + b.rows(), threads);
  (b.rows() < kLanes<T> ? iou_along_columns<T> : iou_along_rows<T>)(a, b, args.out.as<T>(), threads);
}

}  // namespace

void box_iou(const BoxIouArgs& args, Context& context) {
  (any_float64(args.out) ? box_iou_in<double> : box_iou_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
