"""Every derivative, in every mode, is right; the few that are not offered raise."""

import itertools

import inputs
import pytest
import reference
import torch
from op_calls import (
    DIFFERENTIABLE_OPS,
    FIXED_SHAPE_OPS,
    OPS,
    VARIABLE_LENGTH_OPS,
    arguments,
    outputs,
    tensor_names,
)
from op_checks import assert_identical, assert_near, floats, moved
from op_records import RECORDS
from torch import func
from torch.autograd import forward_ad, gradcheck
from torch.autograd.functional import jacobian
from torch.autograd.gradcheck import gradgradcheck
from torch.utils._pytree import tree_map

import torchroi

# name -> (a function of tensors only, a point away from its kinks)
CASES = {
    f"{op}-{label}" if label else op: point
    for op in DIFFERENTIABLE_OPS
    for label, point in RECORDS[op].derivatives.points.items()
}


def record_of(name):
    return RECORDS[name.split("-")[0]]


def promised(name):
    return record_of(name).derivatives


SMOOTH = [name for name in CASES if promised(name).expected is None]
LINEAR_IN_FEATURES = [name for name in CASES if promised(name).second == "features"]
BOX_OPS = [name for name in SMOOTH if name not in LINEAR_IN_FEATURES]

every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def no_vmap_fallback():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.fixture
def case(device, name):
    function, point = CASES[name]
    return function, moved(point, device)


@pytest.fixture
def twice_differentiable(case, name):
    """The case as a function of the arguments whose second derivative is promised."""
    function, point = case
    if name in BOX_OPS:
        return case
    return lambda *maps: function(*maps, point[-1]), point[:-1]


def tracked(point):
    return tuple(tensor.detach().requires_grad_() for tensor in point)


def directions(point, seed=5):
    return tuple(inputs.normal(*t.shape, seed=seed + i).to(t) for i, t in enumerate(point))


def every_argument(point):
    return tuple(range(len(point)))


def loss_of(function):
    """Not linear, so that the output's gradient depends on the point too."""
    return lambda *point: function(*point).sin().sum()


def along(blocks, tangents):
    """A Jacobian, given as one block for each argument, times a direction."""
    return sum(torch.tensordot(b, t, t.dim()) for b, t in zip(blocks, tangents, strict=True))


def assert_all_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradcheck(case, backend):
    function, point = case
    assert gradcheck(
        function,
        tracked(point),
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
        fast_mode=backend == "emulated",
    )


@pytest.mark.parametrize("name", [*BOX_OPS, *LINEAR_IN_FEATURES])
def test_gradgradcheck(twice_differentiable):
    function, point = twice_differentiable
    assert gradgradcheck(
        function, tracked(point), check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True
    )


@every_case
def test_function_transforms_agree_with_backward(case):
    function, point = case
    expected, argnums = jacobian(function, point), every_argument(point)
    assert_all_near(func.jacrev(function, argnums)(*point), expected)
    assert_all_near(func.jacfwd(function, argnums)(*point), expected)

    value, tangent = func.jvp(function, point, directions(point))
    assert_identical(value, function(*point))
    assert_all_near(tangent, along(expected, directions(point)))

    gradients = func.grad(loss_of(function), argnums)(*point)
    assert_all_near(gradients, jacobian(loss_of(function), point))


@every_case
def test_each_argument_alone_can_carry_a_tangent(case):
    function, point = case
    for i, (block, tangent) in enumerate(zip(jacobian(*case), directions(point), strict=True)):
        with torch.no_grad(), forward_ad.dual_level():
            output = function(*point[:i], forward_ad.make_dual(point[i], tangent), *point[i + 1 :])
            assert_all_near(forward_ad.unpack_dual(output).tangent, along([block], [tangent]))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tangents_have_the_outputs_dtype(case, dtype):
    function, point = case
    point = tuple(tensor.to(dtype) for tensor in point)
    value, tangent = func.jvp(function, point, directions(point))
    assert tangent.dtype == value.dtype
    widened = [tuple(t.double() for t in group) for group in (point, directions(point))]
    expected = func.jvp(function, *widened)[1]
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    torch.testing.assert_close(tangent.double(), expected, rtol=tolerance, atol=tolerance)


def _reverse_over_reverse(loss, point, tangents):
    point = tracked(point)
    gradients = torch.autograd.grad(loss(*point), point, create_graph=True)
    return torch.autograd.grad(along(gradients, tangents), point, materialize_grads=True)


def _forward_over_reverse(loss, point, tangents):
    return func.jvp(func.grad(loss, every_argument(point)), point, tangents)[1]


def _reverse_over_forward(loss, point, tangents):
    return func.grad(lambda *at: func.jvp(loss, at, tangents)[1], every_argument(point))(*point)


def _forward_over_forward(loss, point, tangents):
    return func.jacfwd(lambda *at: func.jvp(loss, at, tangents)[1], every_argument(point))(*point)


def _whole_hessian(loss, point, tangents):
    return tuple(along(row, tangents) for row in func.hessian(loss, every_argument(point))(*point))


def _finite_differences(loss, point, tangents, step=1e-6):
    ahead, behind = (
        jacobian(loss, tuple(p + move * t for p, t in zip(point, tangents, strict=True)))
        for move in (step, -step)
    )
    return tuple((a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True))


every_second_order_mode = pytest.mark.parametrize(
    "hessian_times",
    [
        _reverse_over_reverse,
        _forward_over_reverse,
        _reverse_over_forward,
        _forward_over_forward,
        _whole_hessian,
    ],
)


@pytest.mark.parametrize("name", [*BOX_OPS, *LINEAR_IN_FEATURES])
@every_second_order_mode
def test_promised_second_derivatives(twice_differentiable, hessian_times):
    function, point = twice_differentiable
    args = loss_of(function), point, directions(point)
    torch.testing.assert_close(hessian_times(*args), _finite_differences(*args), rtol=0, atol=1e-6)


def assert_right_or_refused(compute, expected):
    try:
        actual = compute()
    except RuntimeError as error:
        assert "derivative" in str(error)
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name not in BOX_OPS])
@every_second_order_mode
def test_other_second_derivatives_are_right_or_raise(case, name, hessian_times):
    function, point = case
    at = point, directions(point)
    if name in SMOOTH:
        expected = _finite_differences(loss_of(function), *at)
    else:
        expected = _reverse_over_reverse(loss_of(promised(name).expected), *at)
    if promised(name).second == "all":
        assert_all_near(hessian_times(loss_of(function), *at), expected)
    else:
        assert_right_or_refused(lambda: hessian_times(loss_of(function), *at), expected)


@pytest.mark.parametrize("name", ["box_iou"])
@every_second_order_mode
def test_third_derivatives_are_right_or_raise(case, hessian_times):
    function, point = case
    first = directions(point, seed=9)

    def slope_of(function):
        return lambda *at: along(func.grad(loss_of(function), (0, 1))(*at), first)

    expected = _reverse_over_reverse(slope_of(reference.pairwise_iou), point, directions(point))
    assert_right_or_refused(
        lambda: hessian_times(slope_of(function), point, directions(point)), expected
    )


@pytest.mark.parametrize("op", [op for op in OPS if op not in DIFFERENTIABLE_OPS])
def test_ops_without_derivatives_return_indices_or_raise(device, op):
    given = moved(arguments(op), device)
    if not any(output.is_floating_point() for output in outputs(op, given)):
        given["boxes"].requires_grad_()
        assert not any(output.requires_grad for output in outputs(op, given))
        return
    names = tensor_names(op)
    point = tuple(given[name] for name in names)

    def call(*tensors):
        return outputs(op, given | dict(zip(names, tensors, strict=True)))

    with pytest.raises(RuntimeError, match=op):
        func.jvp(call, point, directions(point))


def _variants(tensor):
    """Three different valid values for an argument, stacked along a new dimension 1."""
    rolled = tensor.roll(1, 0)
    return torch.stack([tensor, rolled, rolled.roll(1, 0) if len(tensor) > 2 else tensor], 1)


def _subsets(items):
    return [c for n in range(len(items)) for c in itertools.combinations(items, n + 1)]


@pytest.mark.parametrize("op", FIXED_SHAPE_OPS)
def test_vmap_equals_a_loop(device, op):
    given = moved(arguments(op), device)

    def call(mapped):
        return outputs(op, {**given, **mapped})

    for names in _subsets(tensor_names(op)):
        batch = {name: tree_map(_variants, given[name]) for name in names}
        looped = [call(tree_map(lambda stack, i=i: stack[:, i], batch)) for i in range(3)]
        expected = [torch.stack(results) for results in zip(*looped, strict=True)]
        torch.testing.assert_close(func.vmap(call, 1)(batch), expected)


@pytest.mark.parametrize("name", [name for name in CASES if not record_of(name).variable_length])
def test_per_sample_gradients(case):
    function, point = case
    gradient = func.grad(loss_of(function), every_argument(point))
    for mapped in _subsets(every_argument(point)):
        moved_point = [1.013 * p if i in mapped else p for i, p in enumerate(point)]
        batch = [
            torch.stack([p, moved_point[i]]) if i in mapped else p for i, p in enumerate(point)
        ]
        in_dims = tuple(0 if i in mapped else None for i in every_argument(point))
        expected = tuple(
            map(torch.stack, zip(gradient(*point), gradient(*moved_point), strict=True))
        )
        assert_all_near(func.vmap(gradient, in_dims)(*batch), expected)


@pytest.mark.parametrize("op", VARIABLE_LENGTH_OPS)
def test_variable_length_nms_under_vmap_points_to_padded_nms(device, op):
    given = moved(arguments(op), device)
    with pytest.raises(RuntimeError, match=f"^{op}: .*padded_nms"):
        func.vmap(lambda scores: outputs(op, {**given, "scores": scores}), 1)(
            _variants(given["scores"])
        )


def test_gradient_descent_moves_a_box_onto_a_patch(device):
    ys, xs = torch.meshgrid(torch.arange(24.0), torch.arange(32.0), indexing="ij")
    image = torch.stack([(xs / 6).sin(), (xs / 6).cos(), (ys / 6).sin(), (ys / 6).cos()])[None].to(
        device
    )
    goal, box = moved([floats([[12, 6, 24, 18]]), floats([[8.3, 9.1, 22.2, 16.4]])], device)

    def crop(box):
        return torchroi.roi_align(image, [box], 4, sampling_ratio=2, aligned=True)

    patch, optimizer = crop(goal), torch.optim.SGD([box.requires_grad_()], lr=2)
    for _ in range(60):
        optimizer.zero_grad()
        (crop(box) - patch).square().sum().backward()
        optimizer.step()
    assert (box - goal).abs().max() < 0.05


@pytest.mark.parametrize("name", LINEAR_IN_FEATURES)
@pytest.mark.parametrize("boxes_need_gradient", [False, True])
def test_features_are_saved_only_for_box_gradients(case, name, boxes_need_gradient):
    function, point = case
    *maps, boxes = tracked(point)
    saved = []

    def record(tensor):
        saved.append(tensor.untyped_storage().data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(*maps, boxes.requires_grad_(boxes_need_gradient))
    is_saved = maps[0].untyped_storage().data_ptr() in saved
    assert is_saved == (boxes_need_gradient and not promised(name).constant_in_boxes)


@pytest.mark.parametrize("name", [name for name in CASES if not promised(name).constant_in_boxes])
def test_changing_a_saved_tensor_is_noticed_or_harmless(case):
    function, point = case
    leaves = tracked(point)
    expected = jacobian(loss_of(function), point)
    copies = [leaf.clone() for leaf in leaves]
    loss = loss_of(function)(*copies)
    copies[0].mul_(2)
    try:
        gradients = torch.autograd.grad(loss, leaves)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_all_near(gradients, expected)


@every_case
def test_outputs_can_be_changed_in_place(case):
    function, point = case
    doubled = jacobian(lambda *at: function(*at).mul_(2).sum(), point)
    assert_near(doubled[0], jacobian(lambda *at: 2 * function(*at).sum(), point)[0])
