// Derivatives of the IoU family. The gradient has a kernel; forward mode and higher orders run the
// kernel's own formula on tensors.
#include <ATen/ops/stack.h>

#include "core/jet.h"

#include "core/registration.h"
#include "geometry/iou.h"
#include "ops/iou/derivatives.h"

namespace torchroi::iou_op {
namespace {

// The arguments that both ops have.
struct Operands {
  Tensor boxes1, boxes2;
  IouKind kind;
  double eps;

  explicit Operands(const Arguments& arguments)
      : boxes1(arguments.tensor("boxes1")),
        boxes2(arguments.tensor("boxes2")),
        kind(parse_kind("box_iou", arguments["kind"].toStringView())),
        eps(arguments["eps"].toDouble()) {}

  // Each pair's gradients by its two boxes, as the boxes change at the given tangents.
  PairGradients<Jet> gradients(const Jet& upstream, const Tensor& tangent1,
                               const Tensor& tangent2) const {
    return iou_gradients(to_box(boxes1, tangent1, -1), to_box(boxes2, tangent2, -2), kind, eps,
                         upstream);
  }

  Tensor directional_derivative(const Tensor& tangent1, const Tensor& tangent2) const {
    const auto [by_a, by_b] = gradients(splat<Jet>(1), {}, {});
    return sum_of(dot(by_a, tangent1, -1), dot(by_b, tangent2, -2));
  }

  // The change in both gradients. At least one of the three tangents is defined.
  Tensors gradient_tangents(const Jet& upstream, const Tensor& tangent1,
                            const Tensor& tangent2) const {
    const auto [by_a, by_b] = gradients(upstream, tangent1, tangent2);
    return {total(by_a, /*transposed=*/false), total(by_b, /*transposed=*/true)};
  }

  // Sums each row of the four corners' tangents. torch splits a lone sum among its threads, and
  // rounds differently with their number; it gives each of several contiguous ones to one thread.
  static Tensor total(const Box<Jet>& box, bool transposed) {
    Tensors corners;
    for (const Jet* corner : {&box.x1, &box.y1, &box.x2, &box.y2}) {
      corners.push_back(transposed ? corner->tangent.mT() : corner->tangent);
    }
    return at::stack(corners, -2).contiguous().sum(-1);
  }

  // One coordinate of every box, ready to broadcast along `dim` of the output.
  static Tensor coordinate(const Tensor& boxes, int64_t index, int64_t dim) {
    return boxes.defined() ? boxes.select(-1, index).unsqueeze(dim) : boxes;
  }

  Box<Jet> to_box(const Tensor& boxes, const Tensor& tangent, int64_t dim) const {
    const auto jet = [&](int64_t i) {
      return Jet{coordinate(boxes, i, dim), coordinate(tangent, i, dim)};
    };
    return make_box(jet(0), jet(1), jet(2), jet(3), kind);
  }

  static Tensor dot(const Box<Jet>& box, const Tensor& tangent, int64_t dim) {
    Tensor sum;
    int64_t index = 0;
    for (const Jet* corner : {&box.x1, &box.y1, &box.x2, &box.y2}) {
      sum = sum_of(sum, scaled(coordinate(tangent, index++, dim), corner->value));
    }
    return sum;
  }
};

}  // namespace

const Derivative kDerivative{
    "BoxIouBackward", save_arguments,
    [](const Arguments& saved, const Tensors& grads, const Needs&) {
      const Tensors both =
          TORCHROI_OP(_box_iou_backward).call_by_name(saved.with({{"grad", grads[0]}}));
      return Arguments{{"boxes1", both[0]}, {"boxes2", both[1]}};
    },
    [](const Arguments& arguments, const Tensors&, const Arguments& tangents) {
      return Tensors{Operands(arguments).directional_derivative(tangents.tensor("boxes1"),
                                                                tangents.tensor("boxes2"))};
    }};

const Derivative kBackwardDerivative{
    "BoxIouBackwardBackward", save_arguments,
    [](const Arguments& saved, const Tensors& grads, const Needs& needs) {
      const Operands operands(saved);
      Arguments gradients;
      if (needs("grad")) gradients.set("grad", operands.directional_derivative(grads[0], grads[1]));
      if (!needs("boxes1") && !needs("boxes2")) return gradients;
      // The Hessian is symmetric, so its product with `grads` is a tangent of the gradient.
      const Tensors both =
          operands.gradient_tangents(Jet{saved.tensor("grad")}, grads[0], grads[1]);
      return gradients.with({{"boxes1", both[0]}, {"boxes2", both[1]}});
    },
    [](const Arguments& arguments, const Tensors&, const Arguments& tangents) {
      const Jet upstream{arguments.tensor("grad"), tangents.tensor("grad")};
      return Operands(arguments).gradient_tangents(upstream, tangents.tensor("boxes1"),
                                                   tangents.tensor("boxes2"));
    }};

}  // namespace torchroi::iou_op
