// A thread owns an image.
#include "ops/mine_hard_negatives.h"

#include "cpu/miner.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"

namespace ssd::SSD_ISA {
namespace {

template <class T>
void mine_in(const MineArgs& args, int threads) {
  const int64_t images = args.out.size[1], prior_count = args.out.size[2];
  if (prior_count == 0) return;
  for_items(images, threads_for(images * prior_count * 0.5, threads), [&] {
    return [&, miner = Miner<T>()](int64_t image) mutable {
      bool* chosen = &args.out.at<bool>(0, image, 0);
      std::memset(chosen, 0, prior_count);
      miner.mine(Matrix<T>::column(args.loss, image), &args.matches.at<int64_t>(0, image, 0), args.quota,
                 [&](int64_t prior) { chosen[prior] = true; });
    };
  });
}

}  // namespace

void mine_hard_negatives(const MineArgs& args, Context& context) {
  (any_float64(args.loss) ? mine_in<double> : mine_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
