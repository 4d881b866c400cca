"""The rules that hold for every op: dtypes, strides, empty inputs, repeatability and modules."""

import pickle

import inputs
import pytest
import torch
from op_calls import (
    DIFFERENTIABLE_OPS,
    MATRIX_OPS,
    OPS,
    POOLING_OPS,
    TENSORS,
    arguments,
    changed,
    outputs,
    outputs_and_gradients,
    tensor_names,
)
from op_checks import assert_identical, assert_near, moved, only_on
from op_records import RECORDS
from torch.utils._pytree import tree_leaves

import torchroi

every_op = pytest.mark.parametrize("op", OPS)
REAL_DTYPES = [*inputs.FEATURE_DTYPES, *inputs.INTEGER_DTYPES, torch.uint16, torch.uint64]


def assert_alike(actual, expected, arithmetic=None):
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.is_floating_point():
            assert_near(ours, theirs, arithmetic)
        else:
            assert_identical(ours, theirs)


def feature_name(op):
    return RECORDS[op].features


@every_op
def test_the_sample_matches_the_reference(device, op):
    expected = tree_leaves(RECORDS[op].reference(**arguments(op, 20)))
    assert_alike(moved(outputs(op, moved(arguments(op, 20), device)), "cpu"), expected)


@pytest.mark.parametrize(("op", "name"), [pair for pair in TENSORS if "boxes" in pair[1]])
def test_boxes_may_have_any_real_dtype(device, op, name):
    given = moved(arguments(op), device)
    expected = outputs(op, given)
    for dtype in REAL_DTYPES:
        actual = outputs(op, changed(given, name, lambda boxes, dtype=dtype: boxes.to(dtype)))
        assert_alike(actual, expected, torch.float32)
        widened = dtype == torch.float64 and RECORDS[op].dtype_follows_boxes
        if actual[-1].is_floating_point():
            assert actual[-1].dtype == (torch.float64 if widened else torch.float32)


@pytest.mark.parametrize(
    ("op", "name"), [pair for pair in TENSORS if pair[1] in ("scores", "idxs")]
)
def test_scores_and_groups_may_have_any_real_dtype(device, op, name):
    given = moved(arguments(op), device)
    for dtype in REAL_DTYPES:
        actual = outputs(op, {**given, name: given[name].to(dtype)})
        assert_alike(actual, outputs(op, given), torch.float32)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(device, op, dtype):
    given = widened = moved(arguments(op, dtype=dtype), device)
    for name in tensor_names(op):
        if tree_leaves(given[name])[0].is_floating_point():
            widened = changed(widened, name, torch.Tensor.float)
    actual = outputs_and_gradients(op, given, lambda gradient: gradient.sign())
    assert_alike(actual, outputs_and_gradients(op, widened, lambda gradient: gradient.sign()))
    result = actual[len(outputs(op, given)) - 1]
    assert result.dtype == (torch.float32 if RECORDS[op].dtype_follows_boxes else dtype)


@pytest.mark.parametrize("op", POOLING_OPS)
def test_pooling_arithmetic_follows_the_features_not_the_boxes(device, op):
    given = moved(arguments(op), device)
    given["boxes"][:, 1:] *= 1.1
    precise = changed(given, "boxes", torch.Tensor.double)
    assert_identical(outputs(op, precise), outputs(op, given))
    given, precise = (changed(g, feature_name(op), torch.Tensor.double) for g in (given, precise))
    assert_identical(outputs(op, precise), outputs(op, given))


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_changes_nothing(device, op, dtype):
    given = moved(arguments(op, dtype=dtype), device)
    expected = outputs_and_gradients(op, given)
    for autocast_dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device.type, autocast_dtype):
            assert_identical(outputs_and_gradients(op, given), expected)


@every_op
@pytest.mark.parametrize("striding", inputs.STRIDINGS)
def test_any_strides_work(device, op, striding):
    given, restride = moved(arguments(op), device), inputs.STRIDINGS[striding]
    for name in tensor_names(op):
        strided = changed(given, name, restride)
        dense = changed(strided, name, torch.Tensor.contiguous)
        assert_alike(outputs_and_gradients(op, strided), outputs_and_gradients(op, dense))
    assert_alike(
        outputs_and_gradients(op, given, restride),
        outputs_and_gradients(op, given, lambda gradient: restride(gradient).contiguous()),
    )


@pytest.mark.parametrize("op", POOLING_OPS)
@pytest.mark.parametrize("striding", inputs.STRIDINGS)
@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_any_strides_work_for_wide_features(device, op, striding, layout, dtype):
    def restride(maps):
        return inputs.STRIDINGS[striding](maps.contiguous(memory_format=inputs.LAYOUTS[layout]))

    given = moved(arguments(op, 3, channels=24, dtype=dtype), device)
    strided = changed(given, feature_name(op), restride)
    dense = changed(strided, feature_name(op), torch.Tensor.contiguous)
    assert_alike(
        outputs_and_gradients(op, strided, restride),
        outputs_and_gradients(op, dense, lambda gradient: restride(gradient).contiguous()),
    )


@every_op
def test_lazily_negated_views_are_resolved(device, op):
    given = moved(arguments(op), device)
    for name in tensor_names(op):
        negated = changed(given, name, lambda tensor: torch._neg_view(-tensor))
        assert_identical(outputs(op, negated), outputs(op, given))


@pytest.mark.parametrize("op", POOLING_OPS)
@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("count", [0, 3])
def test_output_is_contiguous_and_gradients_follow_the_input(device, op, layout, count):
    memory_format = inputs.LAYOUTS[layout]
    given = moved(arguments(op, count, channels=8), device)
    given = changed(given, feature_name(op), lambda maps: maps.to(memory_format=memory_format))
    output, *feature_gradients, _ = outputs_and_gradients(op, given)
    assert output.is_contiguous()
    assert all(grad.is_contiguous(memory_format=memory_format) for grad in feature_gradients)


@every_op
def test_no_boxes_give_empty_outputs_and_zero_gradients(device, op):
    given = moved(arguments(op, 0), device)
    empty, usual = outputs(op, given), outputs(op, moved(arguments(op, 1), device))
    for ours, like in zip(empty, usual, strict=True):
        assert (ours.dtype, ours.device, ours.shape[1:]) == (
            like.dtype,
            like.device,
            like.shape[1:],
        )
        assert len(ours) == RECORDS[op].length_without_boxes
    gradients = outputs_and_gradients(op, given)[len(empty) :]
    assert bool(gradients) == (op in DIFFERENTIABLE_OPS)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("op", MATRIX_OPS)
def test_no_columns_give_zero_gradients(device, op):
    given = moved({"boxes1": inputs.boxes(3), "boxes2": torch.zeros(0, 4)}, device)
    expected = [torch.zeros(3, 0), torch.zeros(3, 4), torch.zeros(0, 4)]
    assert_identical(moved(outputs_and_gradients(op, given), "cpu"), expected)


@pytest.mark.parametrize("op", POOLING_OPS)
@pytest.mark.parametrize("images", [0, 1, 2])
def test_empty_lists_of_boxes(device, op, images):
    given = moved({**arguments(op), "boxes": [torch.zeros(0, 4)] * images}, device)
    output, *gradients = outputs_and_gradients(op, given)
    assert output.shape == (0, 3, 3, 2)
    assert gradients[0].shape == (2, 3, 12, 13)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("op", POOLING_OPS)
def test_no_images_or_no_channels(device, op):
    no_images = changed(arguments(op, 0), feature_name(op), lambda maps: maps[:0])
    assert outputs_and_gradients(op, moved(no_images, device))[0].shape == (0, 3, 3, 2)
    output, *gradients = outputs_and_gradients(op, moved(arguments(op, channels=0), device))
    assert output.shape == (6, 0, 3, 2)
    assert not gradients[-1].any()


@every_op
def test_arguments_are_left_unchanged(device, op):
    given = moved(arguments(op), device)
    outputs_and_gradients(op, given)
    for name in tensor_names(op):
        assert_identical(moved(given[name], "cpu"), arguments(op)[name])


@every_op
def test_inference_mode(device, op):
    expected = outputs(op, moved(arguments(op), device))
    with torch.inference_mode():
        assert_identical(outputs(op, moved(arguments(op), device)), expected)


@pytest.fixture
def restore_settings():
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(deterministic)


@pytest.mark.parametrize(
    ("op", "channels", "layout"),
    [(op, 1, "nchw") for op in OPS]
    + [(op, 70, layout) for op in POOLING_OPS for layout in inputs.LAYOUTS],
)
def test_results_are_bitwise_repeatable(device, backend, restore_settings, op, channels, layout):
    count = RECORDS[op].threaded_count
    sizes = (20, channels, 12) if backend == "emulated" else (count, channels, 100)
    given = arguments(op, *sizes)
    if op in POOLING_OPS:
        memory_format = inputs.LAYOUTS[layout]
        given = changed(given, feature_name(op), lambda maps: maps.to(memory_format=memory_format))
    given = moved(given, device)
    torch.set_num_threads(1)
    expected = outputs_and_gradients(op, given)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_identical(outputs_and_gradients(op, given), expected)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("box_iou", [(1, 4), (70000, 4)]),
        ("box_iou", [(70000, 4), (1, 4)]),
        ("box_iou", [(1, 4), (9000, 8, 4)]),
        ("paired_box_iou", [(4,), (70000, 4)]),
    ],
)
def test_long_gradient_sums_are_repeatable(device, backend, restore_settings, op, shapes):
    only_on(backend, "cpu", "cuda")
    given = {
        name: inputs.boxes(torch.Size(shape).numel() // 4).view(shape).to(device)
        for name, shape in zip(("boxes1", "boxes2"), shapes, strict=True)
    }
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(outputs_and_gradients(op, given))
    assert_identical(*results)


@every_op
def test_deterministic_mode_is_accepted_and_finds_nothing_unwritten(device, restore_settings, op):
    given = moved(arguments(op), device)
    expected = outputs_and_gradients(op, given)
    torch.use_deterministic_algorithms(True)  # which also fills torch.empty with NaN
    assert_identical(outputs_and_gradients(op, given), expected)


@pytest.mark.parametrize(
    ("module", "op", "settings"),
    [(module, op, settings) for op in OPS for module, settings in RECORDS[op].modules],
)
def test_modules_are_their_functions(device, module, op, settings):
    given = moved(arguments(op, 12), device)
    tensors = {name: given[name] for name in tensor_names(op)}
    if op in POOLING_OPS:
        tensors["rois"] = tensors.pop("boxes")
    layer = getattr(torchroi, module)(*settings.values())
    assert not layer.state_dict()
    assert all(f"{name}=" in repr(layer) for name in settings)
    for version in (
        layer,
        getattr(torchroi, module)(**settings),
        pickle.loads(pickle.dumps(layer)),
    ):
        assert_identical([version(**tensors)], outputs(op, {**given, **settings}))
