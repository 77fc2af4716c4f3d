// A thread owns an image. It takes bands of candidates in score order, decodes only those, runs NMS on the survivors so
// far plus the band, and stops at K. A box's fate depends only on better boxes, so this equals NMS class by class.
// Soft-NMS starts again after each band, because scores that were passed over can still be picked.
#include "ops/detect.h"

#include "cpu/candidates.h"
#include "cpu/ops.h"
#include "cpu/soft_suppress.h"
#include "cpu/suppress.h"

namespace ssd::SSD_ISA {
namespace {

template <class T>
class ImageDetector {
 public:
  ImageDetector(const DetectArgs& args, int threads)
      : args_(args), threads_(threads), candidates_(args), soft_(args.selection) {}

  void operator()(int64_t image) {
    const int64_t limit = args_.out.scores.size[2];
    const Matrix<T> scores(args_.scores, image);
    if (limit > 0) candidates_.start(scores, band_size(limit, 0, 0), threads_);
    write(image, args_.selection.soft == Soft::none ? select(image, limit) : select_softly(image, limit), limit);
  }

 private:
  using V = Vec<T>;

  // Enough to finish at the survival rate so far. The growth is geometric, so that repeated work stays a constant
  // share.
  static int64_t band_size(int64_t missing, int64_t walked, int64_t kept) {
    if (walked == 0) return 2 * missing + 32;
    return std::clamp(2 * missing * walked / max<int64_t>(kept, 1), walked / 2, 4 * walked) + 32;
  }

  // Adds a band after the first `held` candidates, and returns its size.
  int64_t add_band(int64_t image, int64_t held, int64_t wanted, int64_t& walked) {
    const int64_t added = candidates_.next_band(wanted, keys_, held);
    walked += max(added, wanted / 2);  // bands must grow even if top_k rejects what they hold
    if (added > 0) read_boxes(image, held, held + added);
    return added;
  }

  // This and the next leave the detections at the front of keys_ and boxes_, and return their number.
  int64_t select(int64_t image, int64_t limit) {
    int64_t kept = 0;
    for (int64_t walked = 0; kept < limit && !candidates_.exhausted();) {
      const int64_t added = add_band(image, kept, band_size(limit - kept, walked, kept), walked);
      if (added > 0) kept = keep_survivors(kept + added);
    }
    return min(kept, limit);
  }

  int64_t select_softly(int64_t image, int64_t limit) {
    int64_t picked = 0;
    for (int64_t walked = 0, held = 0; picked < limit && !candidates_.exhausted();) {
      held += add_band(image, held, band_size(limit - picked, walked, picked), walked);
      picked = soft_(keys_, boxes_, groups(held), args_.scores.size[2], held, candidates_.exhausted(), limit);
    }
    for (int64_t i = 0; i < picked; ++i) keys_[i] = soft_.picks()[i].key, boxes_[i] = soft_.picks()[i].box;
    return picked;
  }

  void read_boxes(int64_t image, int64_t begin, int64_t end) {
    const Matrix<T> source(args_.boxes, image);
    Box<T>* boxes = boxes_.reserve(end, begin);
    if (args_.activation == Activation::none) {
      for (int64_t i = begin; i < end; ++i) boxes[i] = source.box(candidates_.prior_of(keys_[i]));
    } else {
      const Matrix<T> priors(args_.priors, image);
      const Clipping& clipping = args_.clipping;
      T height = clipping.height, width = clipping.width;
      if (clipping.sizes.data) {
        const Matrix<T> sizes(clipping.sizes, 0);
        height = sizes.at(image, 0), width = sizes.at(image, 1);
      }
      for (int64_t first = begin; first < end; first += kLanes<T>) {
        int32_t rows[kLanes<T>];
        for (int lane = 0; lane < kLanes<T>; ++lane)
          rows[lane] = candidates_.prior_of(keys_[min(first + lane, end - 1)]);
        const Box<V> decoded = decode(as_offsets(source.gather_boxes(rows)), priors.gather_boxes(rows),
                                      splat_variances<T>(args_.variances));
        store_boxes(boxes + first, clipping.enabled ? clip(decoded, splat(height), splat(width)) : decoded);
      }
    }
    std::fill_n(boxes + end, kLanes<T>, Box<T>{});
  }

  const int32_t* groups(int64_t count) {
    if (args_.selection.class_agnostic) return nullptr;
    int32_t* classes = classes_.reserve(count);
    for (int64_t i = 0; i < count; ++i) classes[i] = candidates_.class_of(keys_[i]);
    return classes;
  }

  int64_t keep_survivors(int64_t count) {
    uint8_t* keep = keep_.reserve(count);
    suppress<T>(boxes_, groups(count), args_.scores.size[2], count, args_.selection.iou_threshold, threads_, keep);
    Key<T>* keys = keys_;
    Box<T>* boxes = boxes_;
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) keys[kept] = keys[i], boxes[kept] = boxes[i], kept += keep[i];
    return kept;
  }

  void write(int64_t image, int64_t count, int64_t limit) const {
    const Detections& out = args_.out;
    out.counts.as<int64_t>()[image] = count;
    Box<T>* boxes = out.boxes.as<Box<T>>() + image * limit;
    T* scores = out.scores.as<T>() + image * limit;
    int64_t *labels = out.labels.as<int64_t>() + image * limit, *indices = out.indices.as<int64_t>() + image * limit;
    for (int64_t row = 0; row < count; ++row) {
      const Key<T> key = keys_[row];
      boxes[row] = boxes_[row], scores[row] = score_of<T>(key);
      labels[row] = candidates_.class_of(key), indices[row] = candidates_.prior_of(key);
    }
    std::fill(boxes + count, boxes + limit, Box<T>{}), std::fill(scores + count, scores + limit, 0);
    std::fill(labels + count, labels + limit, -1), std::fill(indices + count, indices + limit, -1);
  }

  const DetectArgs& args_;
  const int threads_;
  Candidates<T> candidates_;
  // The survivors so far, then the band:
  Buffer<Key<T>> keys_;
  Buffer<Box<T>> boxes_;
  Buffer<int32_t> classes_;
  Buffer<uint8_t> keep_;
  SoftSuppressor<T> soft_;
};

template <class T>
void detect_in(const DetectArgs& args, int threads) {
  const int64_t images = args.scores.size[0];
  const double per_image = args.scores.size[1] * (1 + args.scores.size[2] * 0.1);
  const ThreadSplit split(images, threads_for(images * (per_image + 2000), threads));
  for_items(images, split.across, [&] { return ImageDetector<T>(args, threads_for(per_image, split.within)); });
}

}  // namespace

void detect(const DetectArgs& args, Context& context) {
  (any_float64(args.out.scores) ? detect_in<double> : detect_in<float>)(args, context.threads);
}

}  // namespace ssd::SSD_ISA
