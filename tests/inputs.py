"""Seeded inputs, always made on the CPU so that every back end sees the same numbers."""

import math

import torch

FEATURE_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGER_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
NON_FINITE = [math.nan, math.inf, -math.inf]


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def uniform(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=_generator(seed), dtype=torch.float64).to(dtype)


def normal(*shape, seed=0, dtype=torch.float32):
    drawn = torch.float64 if dtype == torch.float64 else torch.float32
    return torch.randn(shape, generator=_generator(seed), dtype=drawn).to(dtype)


def integers(high, *shape, seed=0):
    return torch.randint(high, shape, generator=_generator(seed))


def scores(*shape, seed=0, dtype=torch.float32):
    """Uniform, and unrelated to boxes made from the same seed."""
    return uniform(*shape, seed=seed + 7919, dtype=dtype)


def features(*shape, seed=0, dtype=torch.float32, layout="nchw"):
    return normal(*shape, seed=seed, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])


def _around(centres, sides):
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def _draws(count, seed):
    return uniform(count, 4, seed=seed, dtype=torch.float64).split(2, 1)


def boxes(count, height=100, width=100, seed=0, dtype=torch.float32):
    """Boxes of 5% to 75% of an image's sides, centred inside it; many cross its border."""
    place, size = _draws(count, seed)
    image = torch.tensor([width, height])
    return _around(place * image, (0.05 + 0.7 * size) * image).to(dtype)


def grid_boxes(count, side=12, seed=0, dtype=torch.float32):
    """Small whole-number boxes: exact in every dtype, and full of ties."""
    corners = integers(side, count, 4, seed=seed)
    corners[:, 2:] += corners[:, :2] + 1
    return corners.to(dtype)


def proposals(count, seed=0, dtype=torch.float32, per_object=10):
    """Jittered clusters around objects of log-uniform size on an 800x1344 image."""
    objects = count // per_object + 1
    place, size = _draws(objects, seed)
    owner = integers(objects, count, seed=seed + 1)
    sides = (16 * (600 / 16) ** size)[owner]
    jitter = 0.15 * normal(count, 4, seed=seed + 2, dtype=torch.float64)
    centres = (place * torch.tensor([1344, 800]))[owner] + jitter[:, :2] * sides
    return _around(centres, sides * jitter[:, 2:].exp()).to(dtype)


def with_image_index(corners, images, seed=0):
    index = integers(images, len(corners), 1, seed=seed + 104729)
    return torch.cat([index.to(corners.dtype), corners], 1)


def rois(count, maps, scale=1.0, seed=0, dtype=torch.float32):
    """[count, 5] RoIs in no particular image order, for the NCHW tensor `maps`."""
    images, _, height, width = maps.shape
    corners = boxes(count, height / scale, width / scale, seed, dtype)
    return with_image_index(corners, images, seed)


def per_image(indexed_boxes, images):
    return [indexed_boxes[indexed_boxes[:, 0] == image, 1:] for image in range(images)]


def blobs(count, height, width, seed=0):
    """[count, height, width] bool masks, each an ellipse with speckles."""
    centres = uniform(count, 2, 1, 1, seed=seed)
    ys, xs = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    inside = (ys - centres[:, 0]) ** 2 + (xs - centres[:, 1]) ** 2 < 0.15
    return inside ^ (uniform(count, height, width, seed=seed + 1) < 0.1)


def _scattered(count, seed, sides=lambda size: 8 + 24 * size):
    place, size = _draws(count, seed)
    return _around(place * 14 * math.sqrt(count), sides(size))


def _disjoint(count, seed):
    cell = torch.randperm(count, generator=_generator(seed))
    corners = torch.stack([cell % 128, cell // 128], 1).double()
    return torch.cat([corners, corners + 1], 1)


def _nested(count, seed):
    _, size = _draws(count, seed)
    return _around(torch.zeros_like(size), 2 ** (100 * size[:, :1] - 50))


def _thin(count, seed):
    def sides(size):
        lying = torch.cat([300 + 900 * size[:, :1], 0.5 + 3 * size[:, 1:]], 1)
        return torch.where(torch.arange(count)[:, None] % 2 == 0, lying, lying.flip(1))

    return _scattered(count, seed, sides)


def _outliers(count, seed):
    corners = _scattered(count, seed)
    corners[::97] *= 1e6
    corners[1::211] -= 1e7
    corners[2::499] = torch.tensor([-1e18, -1e18, 1e18, 1e18])
    corners[3::499] = torch.tensor([-3e38, 0, 3e38, 3e38])
    return corners


def _broken(count, seed):
    corners = _scattered(count, seed)
    corners[::7] = corners[::7][:, [2, 1, 0, 3]]
    corners[1::11] = corners[1::11][:, [2, 3, 0, 1]]
    corners[2::13, 2] = corners[2::13, 0]
    for column in range(4):
        for offset, value in enumerate(NON_FINITE):
            corners[3 + 3 * column + offset :: 101, column] = value
    return corners


# name -> function of (count, seed): the layouts that strain a spatial index.
ARRANGEMENTS = {
    "clustered": lambda count, seed: proposals(count, seed, torch.float64),
    "scattered": _scattered,
    "identical": lambda count, seed: boxes(1, seed=seed, dtype=torch.float64).repeat(count, 1),
    "disjoint": _disjoint,
    "nested": _nested,
    "thin": _thin,
    "mixed": lambda count, seed: _scattered(count, seed, lambda size: 2 ** (13 * size - 2)),
    "whole": lambda count, seed: _scattered(count, seed).div(4).round(),
    "coarse": lambda count, seed: _scattered(count, seed) + 2**25,
    "denormal": lambda count, seed: _scattered(count, seed) * 4e-24,
    "outliers": _outliers,
    "broken": _broken,
}


def arranged(name, count, seed=0, dtype=torch.float32):
    return ARRANGEMENTS[name](count, seed).to(dtype)


def _permuted(tensor):
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _inside(tensor, padded_shape, index):
    """A copy of `tensor` as a view into a larger tensor, whose other elements are poison."""
    poison = math.nan if tensor.is_floating_point() else 1
    return tensor.new_full(padded_shape, poison)[index].copy_(tensor)


def _stepped(tensor):
    every_other = (slice(1, None, 2),) * tensor.dim()
    return _inside(tensor, [2 * size + 1 for size in tensor.shape], every_other)


def _cropped(tensor):
    """A window that keeps the order of the dimensions, channels-last included."""
    order = tensor.dim_order()
    dense = tensor.permute(order)
    window = _inside(dense, [size + 3 for size in dense.shape], (slice(1, -2),) * dense.dim())
    return window.permute([order.index(dim) for dim in range(tensor.dim())])


def _misaligned(tensor):
    dense = tensor.clone()
    storage = tensor.new_zeros(tensor.numel() + 1)
    return storage.as_strided(dense.shape, dense.stride(), 1).copy_(tensor)


def _expanded(tensor):
    """Stride 0 along the first dimension. Unlike the others, this changes the values."""
    return tensor[:1].expand_as(tensor)


# name -> function that lays a tensor out differently. Apply it on the final device.
STRIDINGS = {
    "permuted": _permuted,
    "stepped": _stepped,
    "cropped": _cropped,
    "misaligned": _misaligned,
    "expanded": _expanded,
}
