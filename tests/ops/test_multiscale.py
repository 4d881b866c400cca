"""`multiscale_roi_align` and its module: level choice, mixed levels and scale inference."""

import math
import pickle

import inputs
import numpy as np
import pytest
import reference
import torch
import torchvision
from op_checks import (
    assert_identical,
    assert_index_refused,
    assert_near,
    assert_same_function,
    floats,
    on,
    refusal,
    with_gradients,
)

import torchroi

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
SMALL_CANON = {"canonical_scale": 32, "canonical_level": 4}


@pytest.fixture
def pool(device):
    return on(device, torchroi.multiscale_roi_align)


def pyramid(channels=3, image=(96, 128), scales=SCALES, **options):
    sides = [[math.ceil(side * scale) for side in image] for scale in scales]
    return [inputs.features(2, channels, *hw, seed=i, **options) for i, hw in enumerate(sides)]


def pyramid_rois(count=14, dtype=torch.float32):
    """RoIs that reach every level of `pyramid()` under SMALL_CANON."""
    corners = inputs.boxes(count, 96, 128, dtype=dtype)
    sides = torch.logspace(3, 6.6, count, base=2)[:, None] * floats([1.2, 0.8])
    corners[:, 2:] = corners[:, :2] + sides
    return inputs.with_image_index(corners, 2)


def maps_chosen(pool, boxes, scales, dtype=torch.float32, **canon):
    """Which map each box is pooled from. A number stands for a square of that side."""
    sides = floats([box if isinstance(box, tuple) else (box, box) for box in boxes], dtype)
    maps = [torch.full((1, 1, 2, 2), i + 1.0, dtype=dtype) for i in range(len(scales))]
    centred = torch.cat([-sides / 2, sides / 2], 1)
    output = pool(maps, [centred], 1, scales, 1, True, **canon)
    return [round(value) - 1 for value in output.flatten().tolist()]


def test_levels_change_at_powers_of_two_of_the_canonical_scale(pool):
    sides = [1, 111.99, 112, 223.99, 224, 447.99, 448, 5000, 1e30]
    assert maps_chosen(pool, sides, SCALES) == [0, 0, 1, 1, 2, 2, 3, 3, 3]


def test_the_level_follows_the_area(pool):
    assert maps_chosen(pool, [(448, 112), (7, 7168), (7, 7167)], SCALES) == [2, 2, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_millionth_of_a_level_is_forgiven(pool, dtype):
    sides = [224 * 2**-0.6e-6, 224 * 2**-1.4e-6]
    assert maps_chosen(pool, sides, SCALES, dtype) == [2, 1]


def test_canonical_scale_and_level(pool):
    canon = {"canonical_scale": 100, "canonical_level": 3}
    assert maps_chosen(pool, [99, 100, 199, 200, 400], SCALES, **canon) == [0, 1, 1, 2, 3]


@pytest.mark.parametrize(
    ("levels", "chosen"),
    [
        pytest.param([2, 3, 5], [0, 0, 1, 1, 2, 2], id="the finer on a tie"),
        pytest.param([5, 3, 2], [2, 2, 1, 1, 0, 0], id="coarse first"),
        pytest.param([1, 6], [0, 0, 0, 1, 1, 1], id="the nearest"),
        pytest.param([4, 2, 4, 2], [1, 1, 1, 0, 0, 0], id="the first of equal scales"),
        pytest.param([2.4, 3.7, 4.2], [0, 0, 0, 2, 2, 2], id="fractional"),
        pytest.param([-1, 4], [0, 1, 1, 1, 1, 1], id="finer than the image"),
        pytest.param([3], [0] * 6, id="one"),
        pytest.param([7, 6, 5, 4, 3, 2, 1, 0], [6, 5, 4, 3, 2, 1], id="eight"),
    ],
)
def test_the_nearest_level_present(pool, levels, chosen):
    wanting_levels_1_to_6 = [30, 60, 120, 240, 480, 960]
    assert maps_chosen(pool, wanting_levels_1_to_6, [2.0**-level for level in levels]) == chosen


def test_a_box_with_no_positive_area_takes_the_finest(pool):
    boxes = [0, (900, 0), (-900, 900), (900, -900)]
    assert maps_chosen(pool, boxes, [1 / 16, 1 / 4, 1 / 32]) == [1] * 4


def test_a_box_inverted_on_both_axes_has_a_positive_area(pool):
    assert maps_chosen(pool, [(-900, -900)], SCALES) == [3]


def check(pool, maps, rois, *args, arithmetic=None):
    assert_same_function(
        lambda *maps: pool(list(maps), rois, *args, **SMALL_CANON),
        lambda *maps: reference.multiscale_roi_align(maps, rois, *args, **SMALL_CANON),
        *maps,
        arithmetic=arithmetic,
    )


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("channels", [1, 8, 35])
@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, False), (-1, True)])
def test_values_and_gradients(pool, layout, channels, sampling_ratio, aligned):
    maps = pyramid(channels, layout=layout)
    check(pool, maps, pyramid_rois(), (3, 2), SCALES, sampling_ratio, aligned)


@pytest.mark.parametrize("first", range(4))
@pytest.mark.parametrize("channels", [3, 16])
def test_levels_may_differ_in_order_dtype_and_layout(pool, first, channels):
    scales = [1 / 16, 1 / 4, 1 / 32, 1 / 8]
    dtypes = inputs.FEATURE_DTYPES[first:] + inputs.FEATURE_DTYPES[:first]
    formats = list(inputs.LAYOUTS.values()) * 2
    maps = [
        level.to(dtype, memory_format=memory_format)
        for level, dtype, memory_format in zip(
            pyramid(channels, scales=scales), dtypes, formats, strict=True
        )
    ]
    rois = pyramid_rois().round()  # exact positions, whichever arithmetic a level gets
    check(pool, maps, rois, 2, scales, 2, arithmetic=torch.float32)

    output, *gradients = with_gradients(lambda *maps: pool(list(maps), rois, 2, scales), *maps)
    assert output.dtype == dtypes[0]
    assert [grad.stride() for grad in gradients] == [level.stride() for level in maps]


def test_unused_levels_get_zeros(pool):
    rois = floats([[1, 3, 3, 20, 20]])
    _, used, *unused = with_gradients(lambda *maps: pool(list(maps), rois, 2, SCALES), *pyramid())
    assert used.any()
    assert_identical(unused, [torch.zeros_like(level) for level in pyramid()[1:]])


def test_one_level_alone_can_require_a_gradient(pool):
    maps, rois = pyramid(), pyramid_rois()
    assert_same_function(
        lambda third: pool([*maps[:2], third, maps[3]], rois, 2, SCALES, **SMALL_CANON),
        lambda third: reference.multiscale_roi_align(
            [*maps[:2], third, maps[3]], rois, 2, SCALES, **SMALL_CANON
        ),
        maps[2],
    )


def test_one_level_is_roi_align(pool, device):
    maps, rois = pyramid()[1], pyramid_rois()
    expected = on(device, torchroi.roi_align)(maps, rois, 3, 0.125)
    assert_identical(pool([maps], rois, 3, [0.125]), expected)


def test_non_finite_boxes_give_nan(pool):
    rois = pyramid_rois()
    rois[2, 1], rois[5, 4], rois[9, 2] = inputs.NON_FINITE
    check(pool, pyramid(8), rois, 2, SCALES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_box_gradients_hold_the_level_fixed(pool, dtype):
    maps, by_sampling = pyramid(9, dtype=dtype), reference.roi_align_by_sampling
    assert_same_function(
        lambda rois: pool(maps, rois, 2, SCALES, -1, True, **SMALL_CANON),
        lambda rois: reference.multiscale_roi_align(
            maps, rois, 2, SCALES, -1, True, by_sampling, **SMALL_CANON
        ),
        pyramid_rois(dtype=dtype),
    )


def test_a_bad_image_index_is_an_error(device, tmp_path):
    args = pyramid(), floats([[2, 0, 0, 9, 9]]), 2, SCALES
    assert_index_refused(device, tmp_path, "multiscale_roi_align", "boxes", *args)


def named(maps):
    return {str(i): level for i, level in enumerate(maps)}


@pytest.mark.parametrize("shapes", [[(96, 128), (96, 128)], [(70, 128), (96, 101)], [(75, 99)] * 2])
@pytest.mark.parametrize("names", [["0", "1", "2", "3"], ["1", "2"], ["2"], ["0", "1", "absent"]])
def test_the_module_agrees_with_torchvision(device, shapes, names):
    boxes = inputs.per_image(pyramid_rois(), 2)
    ours = on(device, torchroi.MultiScaleRoIAlign(names, 3, 2, **SMALL_CANON))
    theirs = torchvision.ops.MultiScaleRoIAlign(names, 3, 2, **SMALL_CANON)
    maps = named(pyramid())
    assert_near(ours(maps, boxes, shapes), theirs(maps, boxes, shapes))


def test_the_module_takes_a_coarse_first_dict(device, pool):
    maps, boxes, shapes = named(pyramid()), inputs.per_image(pyramid_rois(), 2), [(96, 128)] * 2
    expected = pool(pyramid(), boxes, 2, SCALES, 2, **SMALL_CANON)
    for names in (list(maps), list(reversed(maps))):
        module = on(device, torchroi.MultiScaleRoIAlign(names, 2, 2, **SMALL_CANON))
        assert_identical(module(dict(reversed(maps.items())), boxes, shapes), expected)


def test_the_module_uses_given_scales_and_alignment(device, pool):
    scales = [0.3, 0.11]
    maps, boxes = pyramid(scales=scales), inputs.per_image(pyramid_rois(), 2)
    expected = pool(maps, boxes, (2, 3), scales, -1, True, **SMALL_CANON)
    for names, given in [(["0", "1"], scales), (["1", "absent", "0"], [0.11, 0.5, 0.3])]:
        module = torchroi.MultiScaleRoIAlign(
            names, (2, 3), -1, aligned=True, scales=given, **SMALL_CANON
        )
        assert_identical(on(device, module)(named(maps), boxes, [(96, 128)] * 2), expected)


def ramp_arguments(map_sides, image_shapes):
    """Arguments from which the module pools 16 times its scale: the map holds column numbers."""
    ramp = torch.arange(float(map_sides[1])).repeat(len(image_shapes), 1, map_sides[0], 1)
    return {"0": ramp}, [floats([[8, 0, 24, 4]])] * len(image_shapes), image_shapes


def inferred_scale(device, module, map_sides, image_shapes):
    return on(device, module)(*ramp_arguments(map_sides, image_shapes))[0].item() / 16


@pytest.mark.parametrize(
    ("map_sides", "image_shapes"),
    [
        ((8, 200), [(5, 800)]),
        ((200, 8), [(800, 5)]),
        ((256, 256), [(600, 700)]),
        ((256, 256), [(600, 700), (1024, 1024)]),
        ((200, 336), [(800, 600), (500, 1333)]),
        ((38, 57), [(150, 225)]),
        ((37, 56), [(151, 227)]),
    ],
    ids=str,
)
def test_the_module_infers_the_scale_despite_padding(device, map_sides, image_shapes):
    module = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    assert inferred_scale(device, module, map_sides, image_shapes) == 1 / 4


def test_the_module_infers_scales_on_each_call(device):
    module = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    assert inferred_scale(device, module, (16, 16), [(64, 64)]) == 1 / 4
    assert inferred_scale(device, module, (16, 16), [(128, 128)]) == 1 / 8


@pytest.mark.parametrize(
    ("cells", "pixels", "stride"),
    [
        (6, 256, 32),
        pytest.param(6, 250, 32, id="AlexNet"),
        pytest.param(3, 125, 32, id="VGG"),
        pytest.param(18, 100, 4, id="72%"),
        pytest.param(17, 100, 8, id="68%"),
        pytest.param(92, 400, 4, id="8 cells short"),
        pytest.param(91, 400, 8, id="9 cells short"),
        pytest.param(64, 32, 0.5, id="larger than the image"),
    ],
)
def test_a_map_may_fall_a_little_short_of_the_image(cells, pixels, stride):
    inferring = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    told = torchroi.MultiScaleRoIAlign(["0"], 1, 1, scales=[1 / stride])
    arguments = ramp_arguments((cells, cells), [(pixels, pixels)])
    assert_identical(inferring(*arguments), told(*arguments))


EAGER = pytest.param(lambda module: module, id="eager")
SCRIPTED = pytest.param(
    lambda module: torch.jit.script(module), id="scripted", marks=pytest.mark.torchscript
)


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, backend="eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("convert", [EAGER, SCRIPTED, torch.fx.symbolic_trace, compiled])
def test_a_fixed_canvas_keeps_the_smallest_scale(convert):
    original = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    module = convert(original)
    for map_sides, image, stride in [
        ((256, 256), (300, 400), 2),  # nothing better is known yet
        ((256, 256), (768, 1024), 4),
        ((256, 256), (480, 640), 4),
        ((256, 256), (300, 400), 4),
        ((150, 200), (300, 400), 2),  # another canvas
    ]:
        assert module(*ramp_arguments(map_sides, [image])).item() == 16 / stride
    pickle.dumps(original)  # It holds nothing of the converter's.


def test_pickling_and_export_keep_the_canvas():
    module = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    small, full = (ramp_arguments((64, 64), [(side, side)]) for side in (100, 256))
    torch.export.export(module, full)
    assert module(*small).item() == 16 / 2  # Exporting taught it nothing.
    module(*full)
    assert pickle.loads(pickle.dumps(module))(*small).item() == 16 / 4
    for strict in (False, True):
        assert torch.export.export(module, small, strict=strict).module()(*small).item() == 16 / 4


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_all_canvases():
    module = compiled(torchroi.MultiScaleRoIAlign(["0"], 1, 1))
    for height, width in [(30, 50), (41, 37), (41, 37), (200, 336)]:
        assert module(*ramp_arguments((height, width), [(4 * height, 4 * width)])).item() == 4


@pytest.mark.parametrize("convert", [EAGER, SCRIPTED])
@pytest.mark.parametrize(
    ("string", "names", "scales"),
    [
        ("feat", ["feat"], None),
        ("feat", ["feat"], [0.1]),
        ("013", ["0", "1"], None),
        ("10", ["1", "0"], [0.1, 0.2]),
    ],
)
def test_the_names_may_be_one_string(convert, string, names, scales):
    maps = dict(zip(["0", "1", "feat", "f"], pyramid(), strict=True))
    arguments = maps, inputs.per_image(pyramid_rois(), 2), [(96, 128)] * 2
    by_string, by_list = (
        torchroi.MultiScaleRoIAlign(given, 2, 2, scales=scales, **SMALL_CANON)
        for given in (string, names)
    )
    assert_identical(convert(by_string)(*arguments), by_list(*arguments))


@pytest.mark.parametrize("convert", [EAGER, SCRIPTED])
@pytest.mark.parametrize("number", [np.int16, torch.tensor])
@pytest.mark.parametrize("scales", [None, [0.25, 0.125]])
def test_the_module_is_built_from_any_scalars(convert, number, scales):
    def build(number, scales):
        canon = {name: number(value) for name, value in SMALL_CANON.items()}
        return torchroi.MultiScaleRoIAlign(
            ["0", "1"], number(3), number(2), aligned=number(1), scales=scales, **canon
        )

    arguments = named(pyramid()), inputs.per_image(pyramid_rois(), 2), [(96, 128)] * 2
    module = build(number, scales and torch.tensor(scales))
    assert_identical(convert(module)(*arguments), build(int, scales)(*arguments))


@pytest.mark.parametrize(
    "image_shapes",
    [
        [(np.int16(800), np.int16(1200))],
        [(torch.tensor(800), torch.tensor(1200))],
        [torch.Size([800, 1200])],
        np.array([[800, 1200]]),
        torch.tensor([[800, 1200]]),
    ],
    ids=["NumPy scalars", "0-d tensors", "Size", "array", "tensor"],
)
def test_image_shapes_may_be_of_any_type(image_shapes):
    module = torchroi.MultiScaleRoIAlign(["0"], 1, 1)
    assert module(*ramp_arguments((200, 300), image_shapes)).item() == 16 / 4


def test_scales_that_require_a_gradient_are_refused():
    with refusal("MultiScaleRoIAlign", "scales"):
        torchroi.MultiScaleRoIAlign(["0"], 1, 1, scales=torch.ones(1, requires_grad=True))


def test_the_module_needs_one_of_its_names(device):
    module = on(device, torchroi.MultiScaleRoIAlign(["p2", "p3"], 2, 2))
    with refusal("MultiScaleRoIAlign", "featmap_names"):
        module(named(pyramid()), [torch.zeros(0, 4)] * 2, [(96, 128)] * 2)
