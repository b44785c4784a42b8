"""Stride predicates are held against a list of every element's address, for every small layout."""

import itertools
import math

import torch

from kernproof.reference.torch_utils import (
    canonicalize_singleton_dim_strides,
    is_meta_module,
    is_non_overlapping_and_dense,
    is_strictly_contiguous,
)

MEMORY, OFFSET = torch.zeros(200), 5


def layouts():
    axes = list(itertools.product((0, 1, 2, 3), (0, 1, 2, 3, 4, 6)))
    small = (chosen for ndim in range(4) for chosen in itertools.product(axes, repeat=ndim))
    four = itertools.product(itertools.product((1, 2), (1, 2, 4, 8)), repeat=4)
    for chosen in itertools.chain(small, four):
        yield MEMORY.as_strided([size for size, _ in chosen], [stride for _, stride in chosen], OFFSET)


def addresses(shape, strides):
    return [sum(map(math.prod, zip(at, strides, strict=True))) for at in itertools.product(*map(range, shape))]


def test_dense_means_each_address_of_one_run_once():
    for t in layouts():
        expected = sorted(addresses(t.shape, t.stride())) == list(range(t.numel()))
        assert is_non_overlapping_and_dense(t) is expected, (t.shape, t.stride())


def test_strictly_contiguous_means_in_order_even_if_an_axis_grew():
    for t in layouts():
        # An axis's stride shows in the addresses once it has two elements and is the outermost.
        sizes = [max(size, 1) for size in t.shape]
        grown = [addresses([2, *sizes[axis + 1 :]], t.stride()[axis:]) for axis in range(t.ndim)]
        expected = all(found == list(range(len(found))) for found in grown)
        assert is_strictly_contiguous(t) is expected, (t.shape, t.stride())
        assert is_strictly_contiguous(torch.empty(t.shape))


def test_canonical_strides_move_no_element():
    for t in layouts():
        canonical = canonicalize_singleton_dim_strides(t)
        assert (canonical.shape, canonical.storage_offset(), canonical.data_ptr()) == (t.shape, OFFSET, t.data_ptr())
        assert addresses(t.shape, canonical.stride()) == addresses(t.shape, t.stride())
        assert (canonical is t) == (canonical.stride() == t.stride())
        assert canonicalize_singleton_dim_strides(canonical) is canonical
        if t.numel():
            assert is_strictly_contiguous(canonical) == t.is_contiguous()
            # torch gives a new axis the stride that spans the next one.
            rebuilt = t.squeeze()
            for axis in reversed([axis for axis, size in enumerate(t.shape) if size == 1]):
                rebuilt = rebuilt.unsqueeze(axis - t.ndim)
            assert canonical.stride() == rebuilt.stride()


def test_the_one_head_whose_stride_crashed_a_kernel():
    t = torch.zeros(2048).as_strided((2, 1, 16, 64), (1024, 1, 64, 1))
    assert t.is_contiguous()
    assert not is_strictly_contiguous(t)
    assert canonicalize_singleton_dim_strides(t).stride() == (1024, 1024, 64, 1)


def test_the_first_columns_of_a_matrix_are_not_dense():
    columns = torch.zeros(2, 32)[:, :16]
    assert not is_non_overlapping_and_dense(columns)
    assert not is_strictly_contiguous(columns)
    assert canonicalize_singleton_dim_strides(columns) is columns


def test_one_meta_tensor_at_any_depth_makes_a_meta_module():
    assert not is_meta_module(torch.nn.ReLU())
    for name in ("weight", "running_mean"):
        norm = torch.nn.BatchNorm1d(2)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sequential(norm))
        assert not is_meta_module(model)
        on_meta = torch.empty(2, device="meta")
        setattr(norm, name, torch.nn.Parameter(on_meta) if name == "weight" else on_meta)
        assert is_meta_module(model)
