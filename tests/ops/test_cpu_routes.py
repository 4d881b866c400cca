"""Every CPU pooling route, forced. docs/cpu-pooling.md describes them."""

import contextlib
import math
import re
from pathlib import Path

import inputs
import pytest
import reference
import torch
from emulator import active_library
from op_checks import assert_identical, assert_near, assert_same_function, floats, with_gradients

import torchroi
from benchmarks import routes as measuring
from benchmarks.forcing import forced, route_names

pytestmark = [
    pytest.mark.parametrize("backend", ["cpu"], indirect=True),
    pytest.mark.usefixtures("backend"),
]
both_ops = pytest.mark.parametrize("op", ["roi_pool", "roi_align"])
both_layouts = pytest.mark.parametrize("layout", inputs.LAYOUTS)

STAGED = {"direct": False, "in_place": False, "planar": False, "streamed": False}
PLANNED = {
    "staged": STAGED,
    "in place": STAGED | {"in_place": True},
    "planar": STAGED | {"planar": True},
    "in place, then planar": STAGED | {"in_place": True, "planar": True},
    "staged and streamed": STAGED | {"streamed": True},
    "planar and streamed": STAGED | {"planar": True, "streamed": True},
}
FORWARD = {"direct": {"direct": True}, **PLANNED}

DENSE = {"direct": False, "sparse_band": False, "several_blocks": False, "streamed": False}
BANDED = {
    "dense": DENSE,
    "sparse": DENSE | {"sparse_band": True},
    "dense and streamed": DENSE | {"streamed": True},
    "several blocks, streamed": DENSE | {"several_blocks": True, "streamed": True},
    "several blocks, sparse": DENSE | {"several_blocks": True, "sparse_band": True},
}
SCATTERED = {
    "into the gradient": {"direct": True, "scatter_buffer": False},
    "into a buffer": {"direct": True, "scatter_buffer": True},
}


@contextlib.contextmanager
def taking(routes):
    with contextlib.ExitStack() as stack:
        for name, taken in routes.items():
            stack.enter_context(forced(active_library(), f"cpu_roi_{name}", taken))
        yield


def on_each(ways, compute):
    results = {}
    for name, routes in ways.items():
        with taking(routes):
            results[name] = compute()
    return results


def assert_same_bits(results):
    """Zeros must agree in sign too. All NaNs count as one."""
    first, *_ = results.values()
    for name, result in results.items():
        assert_identical(result, first)
        assert torch.equal(result.nan_to_num().signbit(), first.nan_to_num().signbit()), name


def mixed_rois(maps):
    """Ordinary boxes, and ones that are whole, tiny, outside, inverted and not finite."""
    height, width = maps.shape[2:]
    awkward = [
        [0, 0, 0, width, height],
        [1, 2.2, 3.4, 2.6, 3.9],
        [0, -40, -40, -9, -9],
        [1, -9, -9, 4, 4],
        [0, 9, 8, 3, 2],
        [1, 0, math.nan, 5, 5],
    ]
    return torch.cat([inputs.rois(6, maps), floats(awkward)])


def test_every_route_is_forced_both_ways():
    ways = (FORWARD | BANDED | SCATTERED).values()
    used = {(f"cpu_roi_{name}", taken) for routes in ways for name, taken in routes.items()}
    names = [name for name in route_names(active_library()) if name.startswith("cpu_roi_")]
    assert used == {(name, taken) for name in names for taken in (False, True)}


def test_forcing_takes_effect_and_ends():
    """RoIAlign's direct and planned routes round differently, which tells them apart."""
    maps = inputs.features(1, 64, 20, 30)
    rois = inputs.rois(9, maps)
    results = on_each({"direct": FORWARD["direct"]}, lambda: torchroi.roi_align(maps, rois, 7))
    chosen = torchroi.roi_align(maps, rois, 7)
    assert not torch.equal(results["direct"], chosen)
    with taking(STAGED):
        assert_identical(torchroi.roi_align(maps, rois, 7), chosen)


def test_an_unknown_route_is_refused():
    with pytest.raises(ValueError, match=r"cpu_roi_direct.*got 'cpu_roi_scenic'"):
        on_each({"scenic": {"scenic": True}}, list)


@both_ops
@both_layouts
@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize(("channels", "output_size"), [(1, (19, 2)), (3, (2, 140)), (51, (3, 4))])
def test_forward_routes(op, layout, dtype, channels, output_size):
    maps = inputs.features(2, channels, 21, 37, dtype=dtype, layout=layout)
    args = maps, mixed_rois(maps), output_size
    expected = getattr(reference, op)(*args)
    results = on_each(FORWARD, lambda: getattr(torchroi, op)(*args))
    for result in results.values():
        assert_near(result, expected)
    if op == "roi_align":
        del results["direct"]
    assert_same_bits(results)


@both_ops
@pytest.mark.parametrize("striding", inputs.STRIDINGS)
def test_forward_routes_on_strided_maps(op, striding):
    maps = inputs.STRIDINGS[striding](inputs.features(2, 18, 21, 37, layout="nhwc"))
    args = maps, mixed_rois(maps), (3, 4)
    expected = getattr(reference, op)(*args)
    for result in on_each(FORWARD, lambda: getattr(torchroi, op)(*args)).values():
        assert_near(result, expected)


@both_ops
@both_layouts
def test_planned_routes_agree_on_the_sign_of_zero(op, layout):
    maps = inputs.features(2, 17, 21, 37, layout=layout).fill_(-0.0)
    maps[:, ::2, 9] = 0.0
    results = on_each(PLANNED, lambda: getattr(torchroi, op)(maps, mixed_rois(maps), (3, 4)))
    assert results["staged"][:6].signbit().any()
    assert_same_bits(results)


@both_layouts
@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize("nan_share", [0, 0.02])
def test_every_route_finds_the_first_maximum(layout, dtype, nan_share):
    """The gradient shows which pixel won, among ties, infinities and NaNs."""
    maps = inputs.features(2, 19, 21, 37, dtype=dtype, layout=layout).round().clamp(max=1)
    maps[:, :, :8, :12] = -math.inf
    maps[inputs.uniform(*maps.shape) < nan_share] = math.nan
    rois = mixed_rois(maps)
    expected = with_gradients(lambda maps: reference.roi_pool(maps, rois, 3), maps, dtype=dtype)

    def pool():
        return with_gradients(lambda maps: torchroi.roi_pool(maps, rois, 3), maps)

    for results in on_each(FORWARD, pool).values():
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted)


@both_layouts
@pytest.mark.parametrize(("channels", "output_size"), [(2, (19, 3)), (35, (3, 140))])
def test_planned_routes_give_the_same_box_gradients(layout, channels, output_size):
    maps = inputs.features(2, channels, 21, 37, layout=layout)
    rois = inputs.rois(3, maps)

    def gradient():
        return with_gradients(lambda rois: torchroi.roi_align(maps, rois, output_size), rois)[1]

    assert_same_bits(on_each(PLANNED, gradient))


@both_layouts
@pytest.mark.parametrize("way", ["staged", "planar"])
def test_box_gradients_on_a_planned_route(layout, way):
    maps = inputs.features(2, 19, 12, 17, layout=layout)
    with taking(PLANNED[way]):
        assert_same_function(
            lambda rois: torchroi.roi_align(maps, rois, (3, 2)),
            lambda rois: reference.roi_align_by_sampling(maps, rois, (3, 2)),
            inputs.rois(3, maps),
        )


@both_layouts
@pytest.mark.parametrize("dtype", inputs.FEATURE_DTYPES)
@pytest.mark.parametrize("channels", [1, 37, 80])
@pytest.mark.parametrize(
    ("op", "ways"),
    [("roi_align", BANDED), ("roi_align", SCATTERED), ("roi_pool", SCATTERED)],
    ids=["roi_align-banded", "roi_align-scattered", "roi_pool"],
)
def test_backward_routes(op, ways, layout, dtype, channels):
    maps = inputs.features(3, channels, 13, 53, dtype=dtype, layout=layout)
    # The first two images have boxes that leave gaps, and the last has none.
    rois = torch.cat([inputs.rois(3, maps[:2]), mixed_rois(maps)[-5:]])

    def gradient(module):
        pool = getattr(module, op)
        return with_gradients(lambda maps: pool(maps, rois, (3, 4)), maps, dtype=dtype)[1]

    results = on_each(ways, lambda: gradient(torchroi))
    assert_same_bits(results)
    assert_near(results.popitem()[1], gradient(reference))


@pytest.mark.parametrize("way", ["direct", "staged", "planar"])
@pytest.mark.parametrize("box_dtype", [torch.float32, torch.float64])
def test_mask_targets_on_every_route(way, box_dtype):
    masks = inputs.blobs(3, 60, 90)
    masks[0] = True
    args = inputs.boxes(24, 60, 90, dtype=box_dtype), inputs.integers(3, 24), (5, 7)
    saturated = (masks.to(torch.uint8) * 0xFF).view(torch.bool)
    with taking(FORWARD[way]):
        output = torchroi.crop_masks(saturated, *args)
    assert output.max() == 1
    assert_near(output, reference.crop_masks(masks, *args))


def test_a_fit_recovers_its_constants_and_makes_none_negative():
    terms = [{"a": a, "b": b, "c": 1} for a in range(1, 5) for b in range(1, 5)]
    constants, error = measuring.fit(terms, [3 * row["a"] + 5 * row["b"] + 7 for row in terms])
    assert constants == pytest.approx({"a": 3, "b": 5, "c": 7})
    assert error < 1e-9
    constants, _ = measuring.fit(terms, [30 * row["a"] - row["b"] for row in terms])
    assert constants["b"] == 0


@pytest.mark.slow
def test_every_cost_constant_can_be_measured_again(capsys):
    threads = torch.get_num_threads()
    try:
        assert measuring.main(["--cases", "2", "--seconds", "0", "--ghz", "3"]) == 0
    finally:
        torch.set_num_threads(threads)
    source = (Path(__file__).parents[2] / "csrc/cpu/roi/costs.h").read_text()
    constants = set(re.findall(r"^constexpr \w+ (k\w+)", source, re.MULTILINE))
    assert set(re.findall(r"\bk[A-Z]\w+", capsys.readouterr().out)) == constants
