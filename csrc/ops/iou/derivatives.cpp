// Derivatives of the IoU family. The gradient has a kernel; forward mode and higher orders run the
// kernel's own formula on tensors.
#include <ATen/ops/stack.h>

#include "core/jet.h"

#include "geometry/iou.h"
#include "ops/iou/derivatives.h"

namespace torchroi {
namespace {

using Needs = Derivative::Needs;

// The last four arguments of both ops.
struct Operands {
  const Tensor &boxes1, &boxes2;
  IouKind kind;
  double eps;

  explicit Operands(ValuesRef values)
      : boxes1(values.end()[-4].toTensor()),
        boxes2(values.end()[-3].toTensor()),
        kind(parse_iou_kind("box_iou", values.end()[-2].toStringView())),
        eps(values.end()[-1].toDouble()) {}

  // Each pair's gradients by its two boxes, as the boxes change at the given tangents.
  std::array<Box<Jet>, 2> gradients(const Jet& upstream, const Tensor& tangent1,
                                    const Tensor& tangent2) const {
    const Box<Jet> a = to_box(boxes1, tangent1, -1), b = to_box(boxes2, tangent2, -2);
    Box<Jet> by_a, by_b;
    add_iou_gradient(a, b, kind, eps, upstream, by_a, by_b);
    return {fold_gradient(a, by_a), fold_gradient(b, by_b)};
  }

  Tensor directional_derivative(const Tensor& tangent1, const Tensor& tangent2) const {
    const auto [by_a, by_b] = gradients(splat<Jet>(1), {}, {});
    return sum_of(dot(by_a, tangent1, -1), dot(by_b, tangent2, -2));
  }

  // The change in both gradients. At least one of the three tangents is defined.
  Tensors gradient_tangents(const Jet& upstream, const Tensor& tangent1,
                            const Tensor& tangent2) const {
    const auto [by_a, by_b] = gradients(upstream, tangent1, tangent2);
    const auto total = [](const Box<Jet>& box, int64_t dim) {
      return at::stack({box.x1.tangent.sum(dim), box.y1.tangent.sum(dim), box.x2.tangent.sum(dim),
                        box.y2.tangent.sum(dim)},
                       -1);
    };
    return {total(by_a, -1), total(by_b, -2)};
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

const Derivative kIouDerivative{
    "BoxIouBackward", save_arguments,
    [](ValuesRef saved, const Tensors& grads, const Needs&) {
      return TORCHROI_OP(_box_iou_backward)({grads[0]}, saved);
    },
    [](ValuesRef arguments, const Tensors&, const Tensors& tangents) {
      return Tensors{Operands(arguments).directional_derivative(tangents[0], tangents[1])};
    }};

const Derivative kIouBackwardDerivative{
    "BoxIouBackwardBackward", save_arguments,
    [](ValuesRef saved, const Tensors& grads, const Needs& needs) {
      const Operands operands(saved);
      // The Hessian is symmetric, so its product with `grads` is a tangent of the gradient.
      Tensors results(2);
      if (needs[1] || needs[2])
        results = operands.gradient_tangents(Jet{saved[0].toTensor()}, grads[0], grads[1]);
      results.insert(results.begin(),
                     needs[0] ? operands.directional_derivative(grads[0], grads[1]) : Tensor());
      return results;
    },
    [](ValuesRef arguments, const Tensors&, const Tensors& tangents) {
      return Operands(arguments).gradient_tangents({arguments[0].toTensor(), tangents[0]},
                                                   tangents[1], tangents[2]);
    }};

}  // namespace torchroi
