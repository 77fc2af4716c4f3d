// A block owns an image, whose losses stay in its cache from one pass of the selection to the next.
#include "cuda/mining.h"
#include "cuda/ops.h"
#include "cuda/storage.h"

namespace ssd::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(kWideBlock<Real>, 1) mine_image(const __grid_constant__ MineArgs args) {
  const int64_t image = blockIdx.x, priors = args.loss.size[2];
  const int64_t* matches = args.matches.as<int64_t>() + image * priors;
  bool* out = args.out.as<bool>() + image * priors;
  block_mine<Real>(
      priors, args.quota,
      [&](int prior) {
        return MinedPrior<Real>{load<Real>(args.loss, 0, image, prior), matches[prior] >= 0,
                                matches[prior] == kBackground};
      },
      [&](int prior, MinedPrior<Real>, bool chosen) { out[prior] = chosen; });
}

template <class Real>
void run(const MineArgs& args, Context& context) {
  const int64_t images = args.loss.size[1], priors = args.loss.size[2];
  Gpu(context).launch(mine_image<Real>, priors > 0 ? images : 0, doubled_to(priors, kWarp, kWideBlock<Real>), args);
}

}  // namespace

void mine_hard_negatives(const MineArgs& args, Context& context) {
  (any_float64(args.loss) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
