// A thread owns a run of tiles, and applies box.h's formula to each.
#include "ops/box_coding.h"

#include "cpu/matrix.h"
#include "cpu/memory.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"
#include "cpu/simd_math.h"

namespace ssd::SSD_ISA {
namespace {

template <class T, Coding kCoding>
void code_tiles(const BoxCodingArgs& args, int64_t image, int64_t begin, int64_t end) {
  const Matrix<T> input(args.input, image), priors(args.priors, image), upstream(args.upstream, image);
  const Matrix<T> out(args.out, image);
  const Variances<Vec<T>> variances = splat_variances<T>(args.variances);
  for (int64_t first = begin * kLanes<T>; first < end * kLanes<T>; first += kLanes<T>) {
    const Box<Vec<T>> values = input.boxes(first), prior = priors.boxes(first);
    if constexpr (kCoding == Coding::encode) {
      out.set_boxes(first, as_box(encode(values, prior, variances)));
    } else if constexpr (kCoding == Coding::decode) {
      out.set_boxes(first, decode(as_offsets(values), prior, variances));
    } else if constexpr (kCoding == Coding::encode_backward) {
      out.set_boxes(first, encode_gradient(as_offsets(upstream.boxes(first)), values, prior, variances));
    } else {
      out.set_boxes(first, as_box(decode_gradient(upstream.boxes(first), as_offsets(values), prior, variances)));
    }
  }
}

template <class T>
void box_coding_in(const BoxCodingArgs& args, int threads) {
  const auto code = args.coding == Coding::encode            ? code_tiles<T, Coding::encode>
                    : args.coding == Coding::decode          ? code_tiles<T, Coding::decode>
                    : args.coding == Coding::encode_backward ? code_tiles<T, Coding::encode_backward>
                                                             : code_tiles<T, Coding::decode_backward>;
  const int64_t images = args.out.size[0], rows = args.out.size[1], tiles = divide_up(rows, kLanes<T>);
  prefer_huge_pages(args.out.data, images * rows * 4 * element_size(args.out.dtype));
  for_ranges(images * tiles, threads_for(images * rows, threads), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t first = begin % tiles, count = min(tiles - first, end - begin);
      code(args, begin / tiles, first, first + count);
      begin += count;
    }
  });
}

}  // namespace

void box_coding(const BoxCodingArgs& args, Context& context) {
  (any_float64(args.input, args.priors) ? box_coding_in<double> : box_coding_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
