// A block owns an image.
#include "cuda/mining.h"
#include "cuda/ops.h"

namespace ssd::cuda {
namespace {

template <class Real, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) mine_image(const __grid_constant__ MineArgs args) {
  constexpr Rank<Real> kPositive = 1;
  const int64_t image = blockIdx.x;
  const int priors = args.loss.size[2];
  const int64_t* matches = args.matches.as<int64_t>() + image * priors;
  bool* out = args.out.as<bool>() + image * priors;
  const auto read = [&](int prior) -> Rank<Real> {
    const int64_t match = matches[prior];
    const Rank<Real> rank = rank_of(load<Real>(args.loss, 0, image, prior));
    return match == kBackground ? rank : match >= 0 ? kPositive : 0;
  };
  const Miner<Real, kThreads, decltype(read)> miner(priors, read);
  unsigned positives = 0;
  miner.for_each([&](int prior, Rank<Real> rank) {
    positives += rank == kPositive;
    if (prior < priors) out[prior] = false;
  });
  miner.mine(args.quota.negatives(block_sum(positives), priors), [&](int prior, Rank<Real>) { out[prior] = true; });
}

template <class Real>
void run(const MineArgs& args, Context& context) {
  const int64_t images = args.loss.size[1], priors = args.loss.size[2];
  const int threads = miners_for(priors);
  Gpu(context).launch(threads == kFewMiners ? mine_image<Real, kFewMiners> : mine_image<Real, kManyMiners>,
                      priors > 0 ? images : 0, threads, args);
}

}  // namespace

void mine_hard_negatives(const MineArgs& args, Context& context) {
  (any_float64(args.loss) ? run<double> : run<float>)(args, context);
}

}  // namespace ssd::cuda
