// A thread owns one box.
#include "cuda/grid.h"
#include "cuda/ops.h"
#include "cuda/storage.h"

namespace ssd::cuda {
namespace {

constexpr int kThreads = 256;

template <class Real>
__global__ void __launch_bounds__(kThreads)
    code_boxes(const __grid_constant__ BoxCodingArgs args, const Variances<Real> variances) {
  const int64_t row = grid_thread_index(), priors = args.input.size[1];
  if (row >= args.input.size[0] * priors) return;
  const int64_t image = row / priors, index = row % priors;
  const Box<Real> prior = load_four<Real>(args.priors, image, index);
  if (args.coding == Coding::encode) {
    store_four(args.out, row, encode(load_four<Real>(args.input, image, index), prior, variances));
  } else if (args.coding == Coding::decode) {
    store_four(args.out, row, decode(load_four<Real, Offsets>(args.input, image, index), prior, variances));
  } else if (args.coding == Coding::encode_backward) {
    const auto upstream = load_four<Real, Offsets>(args.upstream, image, index);
    store_four(args.out, row, encode_gradient(upstream, load_four<Real>(args.input, image, index), prior, variances));
  } else {
    const auto offsets = load_four<Real, Offsets>(args.input, image, index);
    store_four(args.out, row, decode_gradient(load_four<Real>(args.upstream, image, index), offsets, prior, variances));
  }
}

template <class Real>
void run(const BoxCodingArgs& args, Context& context) {
  const int64_t blocks = ceil_div(args.input.size[0] * args.input.size[1], kThreads);
  Gpu(context).launch(code_boxes<Real>, blocks, kThreads, args, rounded<Real>(args.variances));
}

}  // namespace

void box_coding(const BoxCodingArgs& args, Context& context) {
  const bool backward = args.coding == Coding::encode_backward || args.coding == Coding::decode_backward;
  const bool wide = any_float64(args.input, args.priors, backward ? args.upstream : args.out);
  (wide ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
