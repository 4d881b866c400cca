"""What the records of the ops that pool RoIs share."""

import math
from functools import partial

import inputs
import reference
import torch
from op_checks import assert_identical, assert_same_function, with_gradients

import torchroi
from benchmarks.cases import BOTH, Case, case
from benchmarks.dice import MAP_LAYOUTS, MOST_FEATURES
from benchmarks.rows import Row
from benchmarks.workloads import pooling as workloads

BAD_OUTPUT_SIZES = [
    ("output_size", 0, "0"),
    ("output_size", (2, -3), "-3"),
    ("output_size", (2**16 + 1, 1), "65536", "65537"),
    ("output_size", (2, 2, 2), "2"),
]
BAD_ROIS = [
    ("boxes", torch.zeros(6, 4), "5", "[6, 4]"),
    ("boxes", [torch.zeros(6, 5)], "4", "[6, 5]"),
    ("boxes", [torch.zeros(1, 4), torch.zeros(4)], "[4]"),
    ("boxes", [torch.zeros(1, 4)] * 3, "2", "3"),
    ("boxes", [torch.zeros(1, 4), *[torch.zeros(0, 4)] * 6], "2", "7"),
]
BAD_MAPS = [
    ("spatial_scale", math.nan, "nan"),
    ("spatial_scale", math.inf, "inf"),
    ("input", torch.zeros(2, 3, 4, 4).long(), "float"),
    ("input", torch.zeros(1).expand(2, 1, 1, 2**24 + 1), "16777217"),
]
BAD_SAMPLING_RATIO = ("sampling_ratio", 1025, "1024", "1025")

# (RoIs, output side) of Mask R-CNN's box head and mask head, for two images.
HEADS = ((1024, 7), (256, 14))


def sample_on_one_map(scene):
    return {"input": scene.maps(), "boxes": scene.rois, "output_size": (3, 2), "spatial_scale": 0.7}


def with_op_names(reference_function):
    """The reference, taking its first two arguments under the op's names for them."""
    return lambda input, boxes, **options: reference_function(input, boxes, **options)


def indexed(boxes):
    """Adds the image index here, where finite differences cannot disturb it."""
    return torch.cat([torch.tensor([[1], [0]]).to(boxes), boxes], 1)


def draw_scene(draw, count, height, width, scale=1.0):
    """Boxes, and whether the pixels under them may be special.

    Rounding decides which pixels a huge box touches, so the two never come together.
    """
    if draw.chance(0.25):
        boxes = draw.boxes(count, height / scale, width / scale, inputs.NON_FINITE)
        return boxes, boxes.is_floating_point()  # as an integer, inf is merely huge
    return draw.hostile_boxes(count, height / scale, width / scale), False


def check_random_pooling(draw, op):
    images, channels, count = draw.size(3, 1), draw.size(140), draw.size(40)
    height, width = draw.size(40, 1), draw.size(80, 1)
    scales = [draw.choice([1.0, 0.5, 0.3, 1 / 16])]
    boxes, special = draw_scene(draw, count, height, width, scales[0])
    if boxes.is_floating_point():  # A side that overflows has no defined value.
        boxes = torch.where(boxes.isfinite() & (boxes.abs() > 1e37), boxes / 4, boxes)
    rois = draw.strided(inputs.with_image_index(boxes, images, draw.new_seed()))
    maps = [draw.values(images, channels, height, width, special=special)]
    options = {"output_size": (draw.size(18, 1), draw.size(18, 1))}
    if op != "roi_pool":
        options.update(sampling_ratio=draw.choice([-1, 0, 1, 2, 3, 11]), aligned=draw.chance(0.5))
    if op == "multiscale_roi_align":
        for _ in range(draw.size(7)):
            scales.append(2 ** -draw.choice([0, 1, 2, 3, 4, 2.5]))
            sides = draw.size(20, 1), draw.size(20, 1)
            maps.append(draw.values(images, channels, *sides).to(maps[0].dtype))
        options.update(scales=scales, canonical_scale=draw.choice([24, 224]))
    else:
        options.update(spatial_scale=scales[0])
    maps = [draw.strided(level) for level in maps]
    draw.describe(op, (maps, rois, options))

    def call(module, *maps, rois=rois):
        return getattr(module, op)(list(maps) if "scales" in options else maps[0], rois, **options)

    # Even float64 cannot say whether a huge box's sample is just on the map or just off it.
    arithmetic = torch.float32 if (boxes.double().abs() > 1e6).any() else None
    assert_same_function(
        partial(call, torchroi), partial(call, reference), *maps, arithmetic=arithmetic
    )
    box_gradient = with_gradients(lambda rois: call(torchroi, *maps, rois=rois), rois.double())[1]
    assert not box_gradient[:, 0].any()
    some = slice(draw.randint(0, count), None, draw.size(count + 1, 1))
    assert_identical(call(torchroi, *maps, rois=rois[some]), call(torchroi, *maps)[some])


def pooling_row(op, shape, count, side, **more):
    """`shape` is the batch, the channels and the stride of a map of an 800×1344 image."""
    batch, channels, stride = shape
    height, width = 800 // stride, 1344 // stride
    sizes = {"batch": batch, "channels": channels, "map_size": (height, width), "stride": stride}
    settings = {"op": op, "count": count, "output": (side, side), **sizes, **more}
    name = f"{op} {batch}×{channels}×{height}×{width}, {count:,} RoIs, {side}×{side}"
    return Row(name, Case(workloads.pooling, settings))


def draw_pooling(op, dice):
    count, channels, batch = dice.size(1, 20_000), dice.size(1, 2048), dice.size(1, 16)
    map_size, output, stride = dice.shape(1, 2048), dice.shape(1, 256), dice.choice([1, 4, 16])
    side, (passes, cost) = dice.size(1, max(map_size)), dice.passes()
    settings = {
        "op": op,
        "count": count,
        "batch": batch,
        "channels": channels,
        "map_size": map_size,
        "stride": stride,
        "output": output,
        "sides": (math.ceil(side * stride / 8), side * stride),
        "as_list": dice.random() < 0.3,
    }
    ratio = dice.choice([-1, -1, 1, 2, 2, 4]) if op == "roi_align" else -1
    if op == "roi_align":
        settings |= {"sampling_ratio": ratio, "aligned": dice.random() < 0.5}
    samples = math.prod(
        bins * ratio if ratio > 0 else bins + min(side / 2, length)
        for bins, length in zip(output, map_size, strict=True)
    )
    seconds = 6e-9 * cost * count * (channels + 2) * samples
    if batch * channels * math.prod(map_size) > MOST_FEATURES:
        seconds = math.inf
    return case(workloads.pooling, passes, **settings, **dice.storage(MAP_LAYOUTS)), seconds


def small_pooling(op, **options):
    sizes = {"count": 9, "batch": 2, "channels": 5, "map_size": (13, 19), "output": (3, 2)}
    return case(workloads.pooling, BOTH, op=op, stride=16, **sizes, **options)


def in_each_storage(small):
    return [
        small.changed(layout=layout, dtype=dtype, channels=channels)
        for layout in ("contiguous", "channels_last")
        for dtype, channels in ((torch.float32, 72), (torch.float16, 72), (torch.float64, 3))
    ]


def in_extreme_shapes(small):
    """Long bins, many bins, and more RoIs than a backward block scans at once."""
    return [
        small.changed(count=2, map_size=(300, 310), stride=1, sides=(280, 300), output=(1, 1)),
        small.changed(count=3, output=(40, 35)),
        small.changed(count=1100),
    ]
