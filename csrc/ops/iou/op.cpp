// The IoU family. Each public op converts and broadcasts its boxes, and calls `_box_iou`.
#include <ATen/ops/cat.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/registration.h"
#include "core/tensors.h"
#include "ops/iou/derivatives.h"

namespace torchroi::iou_op {

IouKind parse_kind(std::string_view op, std::string_view as_typed) {
  const std::string kind = lower_case(as_typed);
  if (kind == "iou") return IouKind::Plain;
  if (kind == "giou") return IouKind::Generalized;
  if (kind == "diou") return IouKind::Distance;
  TORCH_CHECK_VALUE(kind == "ciou", op,
                    ": kind must be \"iou\", \"giou\", \"diou\" or \"ciou\", got \"", as_typed,
                    "\"");
  return IouKind::Complete;
}

namespace {

using Sizes = c10::SymDimVector;
constexpr double kDefaultEps = 1e-7;

Sizes leading_sizes(const Tensor& tensor, int64_t trailing) {
  return Sizes(tensor.sym_sizes().begin(), tensor.sym_sizes().end() - trailing);
}

Sizes followed_by(Sizes sizes, std::initializer_list<c10::SymInt> more) {
  sizes.append(more);
  return sizes;
}

// Checks the arguments of the two kernel ops, and holds them as the kernels need them.
struct IouCall {
  Checker check;
  Sizes output_sizes;
  IouKind kind;
  double eps;
  Tensor boxes1, boxes2;

  IouCall(const Tensor& first, const Tensor& second, std::string_view kind, double eps)
      : check("box_iou", "boxes1", first), kind(parse_kind("box_iou", kind)), eps(eps) {
    check.rows("boxes1", first, "[..., N, 4]", 4, 2, kAnyRank);
    check.rows("boxes2", second, "[..., M, 4]", 4, first.dim(), first.dim());
    check.shape("boxes2", second, followed_by(leading_sizes(first, 2), {second.sym_size(-2), 4}));
    check.require(first.scalar_type() == arithmetic_type(first), "boxes1", "float32 or float64",
                  first.scalar_type());
    check.require(second.scalar_type() == first.scalar_type(), "boxes2", "of boxes1's dtype",
                  second.scalar_type());
    output_sizes = followed_by(leading_sizes(first, 1), {second.sym_size(-2)});
    boxes1 = first.is_meta() ? first : first.contiguous();
    boxes2 = first.is_meta() ? second : second.contiguous();
  }

  IouProblem problem(void* output) const {
    const int64_t rows = boxes1.size(-2);
    return {boxes1.const_data_ptr(),
            boxes2.const_data_ptr(),
            boxes1.numel() / 4 / rows,
            rows,
            boxes2.size(-2),
            kind,
            eps,
            output};
  }

  Tensor new_like_boxes(c10::SymIntArrayRef sizes) const {
    return new_output(sizes, boxes1, boxes1.scalar_type());
  }

  template <class Problem>
  void run(const Problem& problem) const {
    launch("box_iou", boxes1.device(), boxes1.scalar_type(), problem);
  }
};

Tensor iou_forward(const Tensor& boxes1, const Tensor& boxes2, std::string_view kind, double eps) {
  const IouCall call(boxes1, boxes2, kind, eps);
  Tensor output = call.new_like_boxes(call.output_sizes);
  if (output.is_meta() || output.numel() == 0) return output;
  call.run(call.problem(output.data_ptr()));
  return output;
}

std::tuple<Tensor, Tensor> iou_backward(const Tensor& grad, const Tensor& boxes1,
                                        const Tensor& boxes2, std::string_view kind, double eps) {
  const IouCall call(boxes1, boxes2, kind, eps);
  call.check.shape("grad", grad, call.output_sizes);
  const Tensor grad1 = call.new_like_boxes(boxes1.sym_sizes());
  const Tensor grad2 = call.new_like_boxes(boxes2.sym_sizes());
  if (grad.is_meta()) return {grad1, grad2};
  if (grad.numel() == 0) return {grad1.zero_(), grad2.zero_()};
  const IouProblem problem = call.problem(nullptr);
  const Tensor upstream =
      converted(grad, boxes1.scalar_type()).reshape({problem.batch, problem.rows, problem.columns});
  call.run(IouBackwardProblem{problem, upstream.const_data_ptr(), upstream.stride(0),
                              upstream.stride(1), upstream.stride(2), grad1.data_ptr(),
                              grad2.data_ptr()});
  return {grad1, grad2};
}

bool is_one(const c10::SymInt& size) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1));
}

// Both arguments in their arithmetic type and with one rank, and the sizes they broadcast to.
struct Broadcast {
  Tensor boxes1, boxes2;
  Sizes sizes;
  IouTypes types;
  at::Device device;

  Broadcast(const char* op, const Tensor& first, const Tensor& second, int64_t trailing)
      : types(first, second), device(first.device()) {
    const Checker check(op, "boxes1", first);
    check.rows("boxes1", first, trailing == 2 ? "[..., N, 4]" : "[..., 4]", 4, 1, kAnyRank);
    check.rows("boxes2", second, trailing == 2 ? "[..., M, 4]" : "[..., 4]", 4, trailing, kAnyRank);
    // A single first box gains dimensions of 1 below, which is what torchvision makes of it.
    boxes1 = converted(first, types.arithmetic);
    boxes2 = converted(second, boxes1.scalar_type());
    while (boxes1.dim() < boxes2.dim()) boxes1 = boxes1.unsqueeze(0);
    while (boxes2.dim() < boxes1.dim()) boxes2 = boxes2.unsqueeze(0);
    for (int64_t dim = 0; dim < boxes1.dim() - trailing; ++dim) {
      const c10::SymInt size1 = boxes1.sym_size(dim), size2 = boxes2.sym_size(dim);
      sizes.push_back(is_one(size1) ? size2 : size1);
      if (is_one(size1) || is_one(size2)) continue;
      TORCH_SYM_CHECK(size1.sym_eq(size2), op, ": boxes2 must broadcast with boxes1, of shape ",
                      first.sym_sizes(), ", got ", second.sym_sizes());
    }
  }

  Tensor result(const Tensor& ious) const {
    return types.rounds() ? ious.to(types.result).to(device) : ious;
  }
};

Tensor to_corners(const Tensor& boxes, std::string_view format) {
  if (format == "xyxy") return boxes;
  const Tensor place = boxes.narrow(-1, 0, 2), size = boxes.narrow(-1, 2, 2);
  if (format == "xywh") return at::cat({place, place.add(size)}, -1);
  return at::cat({place.sub(size, 0.5), place.add(size, 0.5)}, -1);
}

Tensor pairwise(const char* op, const Tensor& boxes1, const Tensor& boxes2, std::string_view kind,
                double eps, std::string_view as_typed = "xyxy") {
  const std::string format = lower_case(as_typed);
  const Broadcast both(op, boxes1, boxes2, 2);
  TORCH_CHECK_VALUE(format == "xyxy" || format == "xywh" || format == "cxcywh", op,
                    ": fmt must be \"xyxy\", \"xywh\" or \"cxcywh\", got \"", as_typed, "\"",
                    format == "xywhr" || format == "cxcywhr" || format == "xyxyxyxy"
                        ? "; rotated boxes are not supported"
                        : "");
  TORCH_CHECK(eps >= 0 && std::isfinite(eps), op, ": eps must be finite and at least 0, got ", eps);
  const auto prepare = [&](const Tensor& boxes) {
    const Tensor corners = to_corners(boxes, format);
    return both.sizes.empty()
               ? corners
               : corners.expand_symint(followed_by(both.sizes, {boxes.sym_size(-2), 4}));
  };
  return both.result(
      TORCHROI_OP(_box_iou).call({prepare(both.boxes1), prepare(both.boxes2), kind, eps})[0]);
}

Tensor box_iou(const Tensor& boxes1, const Tensor& boxes2, std::string_view format) {
  return pairwise("box_iou", boxes1, boxes2, "iou", 0, format);
}

Tensor generalized_box_iou(const Tensor& boxes1, const Tensor& boxes2) {
  return pairwise("generalized_box_iou", boxes1, boxes2, "giou", 0);
}

Tensor distance_box_iou(const Tensor& boxes1, const Tensor& boxes2, double eps) {
  return pairwise("distance_box_iou", boxes1, boxes2, "diou", eps);
}

Tensor complete_box_iou(const Tensor& boxes1, const Tensor& boxes2, double eps) {
  return pairwise("complete_box_iou", boxes1, boxes2, "ciou", eps);
}

// Dimensions that only one argument has become the rows or the columns of a pairwise call, so that
// broadcast boxes are never copied out to the output's size.
Tensor paired_box_iou(const Tensor& boxes1, const Tensor& boxes2, std::string_view kind) {
  const Broadcast both("paired_box_iou", boxes1, boxes2, 1);
  parse_kind("paired_box_iou", kind);
  const int64_t rank = both.sizes.size();
  enum Role { kShared, kRow, kColumn };
  std::vector<int64_t> order;
  Sizes sizes;
  c10::SymInt counts[] = {1, 1, 1};
  for (const Role role : {kShared, kRow, kColumn}) {
    for (int64_t dim = 0; dim < rank; ++dim) {
      const bool one1 = is_one(both.boxes1.sym_size(dim)), one2 = is_one(both.boxes2.sym_size(dim));
      if (role != (one1 == one2 ? kShared : one2 ? kRow : kColumn)) continue;
      order.push_back(dim);
      sizes.push_back(both.sizes[dim]);
      counts[role] *= both.sizes[dim];
    }
  }
  const bool in_order = std::is_sorted(order.begin(), order.end());
  std::vector<int64_t> inverse(rank);
  for (int64_t dim = 0; dim < rank; ++dim) inverse[order[dim]] = dim;
  order.push_back(rank);
  const auto prepare = [&](const Tensor& boxes, Role role) {
    return (in_order ? boxes : boxes.permute(order))
        .reshape_symint({counts[kShared], counts[role], 4});
  };
  const Tensor ious =
      TORCHROI_OP(_box_iou)
          .call({prepare(both.boxes1, kRow), prepare(both.boxes2, kColumn), kind, kDefaultEps})[0]
          .reshape_symint(sizes);
  return both.result(in_order ? ious : ious.permute(inverse).contiguous());
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_composite(library, "box_iou(Tensor boxes1, Tensor boxes2, str fmt=\"xyxy\") -> Tensor",
                   box_iou);
  define_composite(library, "generalized_box_iou(Tensor boxes1, Tensor boxes2) -> Tensor",
                   generalized_box_iou);
  define_composite(library,
                   "distance_box_iou(Tensor boxes1, Tensor boxes2, float eps=1e-07) -> Tensor",
                   distance_box_iou);
  define_composite(library,
                   "complete_box_iou(Tensor boxes1, Tensor boxes2, float eps=1e-07) -> Tensor",
                   complete_box_iou);
  define_composite(library,
                   "paired_box_iou(Tensor boxes1, Tensor boxes2, str kind=\"iou\") -> Tensor",
                   paired_box_iou);
  define_kernel(library, "_box_iou(Tensor boxes1, Tensor boxes2, str kind, float eps) -> Tensor",
                iou_forward, autograd_kernel(kDerivative));
  define_kernel(library,
                "_box_iou_backward(Tensor grad, Tensor boxes1, Tensor boxes2, str kind, float eps) "
                "-> (Tensor, Tensor)",
                iou_backward, autograd_kernel(kBackwardDerivative));
}

}  // namespace
}  // namespace torchroi::iou_op
