// A block owns a tile of the result and keeps the tile's boxes of `a` in shared memory. A thread keeps one box of
// `b` in registers and goes down its column, so a warp writes neighbouring elements.
#include "cuda/grid.h"
#include "cuda/ops.h"
#include "cuda/storage.h"

namespace ssd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 16;

template <class Real>
struct RowBoxes {
  MeasuredBox<Real> of[kThreads];
};

struct Tiling {
  int width, height;
  int across, down;  // an image's tiles in each direction
};

template <class Real>
__global__ void __launch_bounds__(kThreads) fill_tile(const __grid_constant__ BoxIouArgs args, const Tiling tiling) {
  auto& row_boxes = shared<RowBoxes<Real>>();
  const int image = blockIdx.x / tiling.across / tiling.down;
  const int64_t first_row = blockIdx.x / tiling.across % tiling.down * tiling.height, columns = args.b.size[1];
  const int rows = lesser<int64_t>(tiling.height, args.a.size[1] - first_row);
  if (thread_index() < rows) {
    row_boxes.of[thread_index()] = measure(load_four<Real>(args.a, image, first_row + thread_index()));
  }
  __syncthreads();

  const int column = blockIdx.x % tiling.across * tiling.width + thread_index() % tiling.width;
  if (column >= columns) return;
  const MeasuredBox<Real> b = measure(load_four<Real>(args.b, image, column));
  Real* out = args.out.as<Real>() + (image * args.a.size[1] + first_row) * columns + column;
  for (int row = thread_index() / tiling.width; row < rows; row += kThreads / tiling.width) {
    const MeasuredBox<Real> a = row_boxes.of[row];
    out[row * columns] = intersection(a, b) > 0 ? iou(a, b) : 0;  // most pairs need no division
  }
}

}  // namespace

void box_iou(const BoxIouArgs& args, Context& context) {
  const int64_t rows = args.a.size[1], columns = args.b.size[1];
  const int width = doubled_to(columns, 1, kThreads);
  const int height = lesser(kThreads, kThreads / width * kRowsPerThread);
  const Tiling tiling{width, height, static_cast<int>(ceil_div(columns, width)),
                      static_cast<int>(ceil_div(rows, height))};
  Gpu(context).launch(any_float64(args.out) ? fill_tile<double> : fill_tile<float>,
                      args.out.size[0] * tiling.down * tiling.across, kThreads, args, tiling);
}

}  // namespace ssd::cuda
