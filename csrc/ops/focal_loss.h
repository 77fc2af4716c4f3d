// Nearly every score has the target 0. Both devices stream all scores through the short formula for that target, with
// a weight of 0 for the few that are matched or ignored, and then give the matched ones the general formula.
#pragma once

#include <cfloat>
#include <type_traits>

#include "core/arguments.h"
#include "core/math.h"

namespace ssd {

struct FocalOptions {
  double positive_weight, negative_weight;  // alpha and 1 - alpha, or 1 and 1
  double gamma, smoothing;
};

// What the forward and the backward pass both use.
struct FocalTerms {
  View logits;     // [B, P, C]
  Targets labels;  // int64 in place of the boxes: [B, G, 1] or [N, 1]
  View matches;    // [B, P] int64, contiguous
  View quality;    // [B, P], or null
  FocalOptions options;
  // Written by the forward pass, read by the backward pass. Its type is the one to compute in.
  View soundness;  // [B] contiguous: 1, or NaN if the image's loss is NaN
};

struct FocalLossArgs {
  FocalTerms terms;
  View loss;  // [B] contiguous, in the type to compute in
};

struct FocalLossBackwardArgs {
  FocalTerms terms;
  View upstream;  // [B] in the type to compute in
  View gradient;  // in the logits' type, laid out densely as [B, P, C] or as [B, C, P]
};

inline FocalTerms read_focal_terms(Arguments& in) {
  const double positive_weight = in.has("alpha") ? in.number("alpha") : 1;
  const double negative_weight = in.has("alpha") ? 1 - positive_weight : 1;
  return {in.tensor("logits"),
          in.targets("labels", "counts"),
          in.indices("matches"),
          in.tensor("quality"),
          {positive_weight, negative_weight, in.number("gamma"), in.number("label_smoothing")},
          in.tensor("soundness")};
}

inline FocalLossArgs read_focal_loss(Arguments& in) { return {read_focal_terms(in), in.tensor("loss")}; }

inline FocalLossBackwardArgs read_focal_loss_backward(Arguments& in) {
  return {read_focal_terms(in), in.tensor("upstream_loss"), in.tensor("gradient")};
}

template <class T>
SSD_SHARED void finish_image(const FocalLossArgs& args, int64_t image, double sum) {
  const T loss = static_cast<T>(sum), soundness = loss - loss + 1;
  args.terms.soundness.as<T>()[image] = soundness, args.loss.as<T>()[image] = loss * soundness;
}

// What an image's gradient is multiplied by.
template <class T>
SSD_SHARED T image_scale(const FocalTerms& terms, const View& upstream, int64_t image) {
  return upstream.at<T>(0, 0, image) * terms.soundness.as<T>()[image];
}

// The exponents that have a shorter formula.
enum class Gamma { zero, two, any };

// sigmoid(x), 1 - sigmoid(x) and ln(1 + e^-|x|), each with a small relative error for any x.
template <class V>
struct Logistic {
  V p, q, log_term;

  static SSD_SHARED V odds_of(V x) { return Math<V>::quick_exp(-Math<V>::abs(x)); }

  SSD_SHARED Logistic(V x, V odds) {
    using M = Math<V>;
    const V greater = M::quick_inverse(odds + 1), lesser = odds * greater;
    p = x > 0 ? greater : lesser, q = x > 0 ? lesser : greater, log_term = M::quick_log1p(odds);
  }
};

// A score's term of the loss or, with kSlope, its derivative. A logit that is not finite gives a term that is not.
template <class T, class V, bool kSlope>
class Focal {
 public:
  Focal(const FocalOptions& options)
      : positive_weight_(M::constant(options.positive_weight)),
        negative_weight_(M::constant(options.negative_weight)),
        gamma_(M::constant(options.gamma)),
        floor_(M::constant(options.smoothing / 2)),
        kind_(options.gamma == 2   ? Gamma::two
              : options.gamma == 0 ? Gamma::zero
                                   : Gamma::any) {}

  SSD_SHARED V negative_weight() const { return negative_weight_; }

  // Calls use(kind) with a std::integral_constant.
  template <class Use>
  SSD_SHARED void with_gamma(Use&& use) const {
    if (kind_ == Gamma::two) return use(std::integral_constant<Gamma, Gamma::two>{});
    if (kind_ == Gamma::zero) return use(std::integral_constant<Gamma, Gamma::zero>{});
    use(std::integral_constant<Gamma, Gamma::any>{});
  }

  // For the target 0, and still to be multiplied by the negative weight.
  template <Gamma kGamma>
  SSD_SHARED V background(V x) const {
    return background<kGamma>(x, Logistic<V>::odds_of(x));
  }

  template <Gamma kGamma>
  SSD_SHARED V background(V x, V odds) const {
    const Logistic<V> s(x, odds);
    const V entropy = M::multiply_add(-floor_, x, M::upper(x, V{}) + s.log_term);
    if constexpr (kGamma == Gamma::zero) return kSlope ? s.p - floor_ : entropy;
    const V focus = kGamma == Gamma::two ? s.p * s.p : M::quick_exp(gamma_ * (M::lower(x, V{}) - s.log_term));
    return focus * (kSlope ? M::multiply_add(gamma_ * s.q, entropy, s.p - floor_) : entropy);
  }

  SSD_SHARED V matched(V x, V target) const {
    const Logistic<V> s(x, Logistic<V>::odds_of(x));
    const V rest = 1 - target, shift = floor_ * (rest - target), yes = target + shift, no = rest - shift;
    const V entropy = (x > 0 ? no : -yes) * x + s.log_term, error = rest * s.p - target * s.q;
    const auto is_exact = M::abs(error) < T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN);  // the power's slope can be infinite
    V focus = kind_ == Gamma::two ? error * error : M::constant(1);
    if (kind_ == Gamma::any) focus = is_exact ? V{} : M::pow(M::abs(error), gamma_);
    const V focus_slope = is_exact ? V{} : gamma_ * focus * (s.p * s.q / error);
    const V weight = positive_weight_ * target + negative_weight_ * rest;
    return weight * (kSlope ? focus_slope * entropy + focus * (no * s.p - yes * s.q) : focus * entropy);
  }

 private:
  using M = Math<V>;
  V positive_weight_, negative_weight_, gamma_, floor_;  // the floor is the smoothed target 0
  Gamma kind_;
};

// An image's scores are taken in the order of the gradient's memory: as lines that are either rows or columns.
SSD_SHARED bool lies_by_column(const View& view) {
  return view.stride[1] == 1 && view.stride[2] != 1 && view.size[1] > 1 && view.size[2] > 1;
}

// Some of an image's rows and columns.
struct ScoreTile {
  int64_t image;
  int first_row, rows, first_column, columns;
};

// Cuts a batch's scores, of which there are some, into tiles. Those that share their rows follow each other.
struct ScoreTiling {
  int priors, classes;
  bool by_column;
  int rows, columns;  // of a whole tile
  int across, per_image;

  ScoreTiling() = default;
  // A tile has at most `capacity` scores, in lines of at most `longest`.
  ScoreTiling(const View& logits, bool by_column, int capacity, int longest)
      : priors(logits.size[1]), classes(logits.size[2]), by_column(by_column) {
    const int length = even_share(by_column ? priors : classes, longest);
    const int lines = even_share(by_column ? classes : priors, capacity / length);
    rows = by_column ? length : lines, columns = by_column ? lines : length;
    across = parts(classes, columns), per_image = across * parts(priors, rows);
  }

  SSD_SHARED ScoreTile tile(int64_t image, unsigned index) const {
    const int row = index / across * rows, column = index % across * columns;
    return {image, row, Math<int>::min(rows, priors - row), column, Math<int>::min(columns, classes - column)};
  }

 private:
  static int parts(int count, int size) { return (count + size - 1) / size; }
  // Avoids a sliver at the end, and keeps to multiples of 16 where it can, so that aligned lines stay aligned.
  static int even_share(int count, int most) {
    if (count <= most) return count;
    return Math<int>::min(most < 16 ? most : most / 16 * 16, parts(parts(count, parts(count, most)), 16) * 16);
  }
};

}  // namespace ssd
