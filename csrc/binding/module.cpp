// The module _ssd_ext. Its functions take tensors that the ssd_ext package has checked and, but for
// the result of nms, allocated.
#include <pybind11/pybind11.h>

#include <algorithm>

#include "binding/call.h"

namespace ssd {
namespace {

using Tensor = py::handle;

void box_iou(Tensor a, Tensor b, Tensor out) {
  Call call;
  call.run(&Kernels::box_iou, {call.view(a), call.view(b), call.view(out)});
}

void match(Tensor priors, Tensor boxes, py::handle counts, double threshold, double ignore_threshold, int force,
           Tensor out) {
  Call call;
  call.run(&Kernels::match,
           {call.view(priors), call.targets(boxes, counts), threshold, ignore_threshold, Force{force}, call.view(out)});
}

void box_coding(int coding, Tensor input, Tensor priors, Tensor upstream, double centre, double size, Tensor out) {
  Call call;
  call.run(&Kernels::box_coding,
           {Coding{coding}, call.view(input), call.view(priors), call.view(upstream), {centre, size}, call.view(out)});
}

void mine_hard_negatives(Tensor loss, Tensor matches, double ratio, int64_t min_negatives, Tensor out) {
  Call call;
  call.run(&Kernels::mine_hard_negatives,
           {call.view(loss), call.view(matches), {ratio, min_negatives}, call.view(out)});
}

// The tuple is: logits, offsets, priors, boxes, counts, matches, the two variances, columns, scales.
LossTerms loss_terms(Call& call, const py::tuple& terms) {
  return {call.view(terms[0]), call.view(terms[1]),
          call.view(terms[2]), call.targets(terms[3], terms[4]),
          call.view(terms[5]), {terms[6].cast<double>(), terms[7].cast<double>()},
          call.view(terms[8]), call.view(terms[9])};
}

void multibox_loss(const py::tuple& terms, Tensor labels, double ratio, int64_t min_negatives, Tensor classification,
                   Tensor localization) {
  Call call;
  call.run(&Kernels::multibox_loss, {loss_terms(call, terms), call.view(labels), Quota{ratio, min_negatives},
                                     call.view(classification), call.view(localization)});
}

void multibox_loss_backward(const py::tuple& terms, Tensor upstream_classification, Tensor upstream_localization,
                            Tensor logits_gradient, Tensor offsets_gradient) {
  Call call;
  call.run(&Kernels::multibox_loss_backward,
           {loss_terms(call, terms), call.view(upstream_classification), call.view(upstream_localization),
            call.view(logits_gradient), call.view(offsets_gradient)});
}

py::object nms(Tensor boxes, Tensor scores, Tensor groups, double iou_threshold) {
  Call call;
  NmsArgs args{call.view(boxes), call.view(scores), call.view_or_null(groups), iou_threshold, {}};
  const int64_t count = args.scores.size[2];
  if (call.is_on_cpu()) {
    dlpack::IndexVector kept(count);
    args.out = kept.view();
    return kept.into_tensor(Runtime::instance->exchange, call.run(&Kernels::nms, args));
  }
  const py::object kept = call.new_empty(count, "int64");
  args.out = call.view(kept);
  return kept.attr("resize_")(call.run(&Kernels::nms, args));
}

// `options` are those of multiclass_nms, and `out` the fields of Detections, each in their order.
void detect(int activation, Tensor scores, Tensor boxes, Tensor priors, double centre, double size, Tensor image_sizes,
            py::handle height, py::handle width, const py::tuple& options, const py::tuple& out) {
  Call call;
  DetectArgs args{Activation{activation},
                  call.view(scores),
                  call.view(boxes),
                  call.view_or_null(priors),
                  {centre, size},
                  {},
                  {},
                  {}};
  args.clipping = {!image_sizes.is_none(), call.view_or_null(image_sizes), 0, 0};
  if (!height.is_none()) args.clipping = {true, {}, height.cast<double>(), width.cast<double>()};
  const int64_t prior_count = args.scores.size[1];
  const int64_t top_k = options[1].is_none() ? prior_count : std::min(options[1].cast<int64_t>(), prior_count);
  args.selection = {options[0].cast<double>(), top_k, options[2].cast<double>(), options[4].cast<bool>(),
                    options[5].cast<bool>()};
  args.out = {call.view(out[0]), call.view(out[1]), call.view(out[2]), call.view(out[3]), call.view(out[4])};
  call.run(&Kernels::detect, args);
}

}  // namespace
}  // namespace ssd

PYBIND11_MODULE(_ssd_ext, module) {
  namespace py = pybind11;
  module.attr("instruction_set") = ssd::Runtime::start().instruction_set.name;
  py::list names;
  for (const auto& set : ssd::usable_instruction_sets()) names.append(set.name);
  module.attr("instruction_sets") = names;
  module.attr("compiler") = SSD_COMPILER;
  module.attr("openmp") = static_cast<bool>(SSD_WITH_OPENMP);
#ifdef SSD_WITH_CUDA
  module.attr("cuda") = SSD_WITH_CUDA;
#else
  module.attr("cuda") = py::none();
#endif

  module.def("box_iou", ssd::box_iou);
  module.def("match", ssd::match);
  module.def("box_coding", ssd::box_coding);
  module.def("mine_hard_negatives", ssd::mine_hard_negatives);
  module.def("multibox_loss", ssd::multibox_loss);
  module.def("multibox_loss_backward", ssd::multibox_loss_backward);
  module.def("nms", ssd::nms);
  module.def("detect", ssd::detect);
}
