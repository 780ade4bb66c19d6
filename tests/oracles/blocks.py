"""Legality by experiment: cut arrays into blocks, and see whether each device's results add up to the true ones."""

import itertools

import numpy as np

COMBINE = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


def devices(mesh):
    return [dict(zip(mesh.names, place, strict=True)) for place in itertools.product(*map(range, mesh.sizes))]


def region(shape, layout, mesh, device):
    parts = []
    for size, axes in zip(shape, layout.dims, strict=True):
        start = 0
        for axis in axes:
            assert size % mesh.size(axis) == 0
            size //= mesh.size(axis)
            start += device[axis] * size
        parts.append(slice(start, start + size))
    return tuple(parts)


def scatter(array, layout, mesh, rng):
    """A block for each device. A partial tensor is made of random terms that reduce to it."""
    groups = list(itertools.product(*(range(mesh.size(axis)) for axis in layout.partial)))
    noise = rng.integers(1, 9, size=(len(groups), *array.shape)).astype(array.dtype)
    if layout.reduction in ("max", "min"):
        winner = rng.integers(len(groups), size=array.shape) == np.arange(len(groups)).reshape(-1, *[1] * array.ndim)
        terms = array + np.where(winner, 0, noise if layout.reduction == "min" else -noise)
    elif layout.partial:
        total = array * len(groups) if layout.reduction == "avg" else array
        terms = np.concatenate([noise[1:], [total - noise[1:].sum(0)]])
    else:
        terms = array[None]
    return [
        np.asarray(
            terms[groups.index(tuple(device[axis] for axis in layout.partial))][
                region(array.shape, layout, mesh, device)
            ]
        )
        for device in devices(mesh)
    ]


def holds(blocks, array, layout, mesh):
    """Whether the devices' blocks are `array` in this layout."""
    everyone = devices(mesh)
    for device in everyone:
        others = [axis for axis in mesh.names if axis not in layout.partial]
        group = [
            block for block, peer in zip(blocks, everyone, strict=True) if all(peer[a] == device[a] for a in others)
        ]
        found, wanted = COMBINE[layout.reduction](group, axis=0), array[region(array.shape, layout, mesh, device)]
        if found.shape != wanted.shape or not np.allclose(found, wanted, atol=1e-7):
            return False
    return True
