"""Version checks, over a list of builds in their order of release."""

import itertools

import pytest
import torch

from kernproof.reference.torch_utils import is_torch_equal, is_torch_equal_or_newer, supports_xpu_graph

RELEASES = ["2.6.0", "2.6.1", "2.9.0", "2.10.0", "2.11.0", "3.0.0"]
BEFORE = [".dev20250101", ".dev20250101+cpu", "a0+git1234567", "rc1"]
FINAL = ["", "+cpu", "+cu128", "+rocm6.2.4", ".post1"]


def test_builds_of_a_release_equal_it_and_builds_before_it_do_not(monkeypatch):
    for (at, release), suffix in itertools.product(enumerate(RELEASES), BEFORE + FINAL):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release + suffix))
        assert is_torch_equal(release + suffix)
        assert supports_xpu_graph() is (at >= RELEASES.index("2.11.0"))
        for target_at, target in enumerate(RELEASES):
            equal = at == target_at and suffix in FINAL
            assert is_torch_equal(target) is is_torch_equal(target.removesuffix(".0")) is equal
            assert is_torch_equal_or_newer(target) is (equal or at > target_at)
            assert is_torch_equal_or_newer(f"{target}.dev") is (at >= target_at)


@pytest.mark.parametrize("check", [is_torch_equal, is_torch_equal_or_newer])
def test_what_is_no_version_is_refused(check):
    with pytest.raises(ValueError, match="latest"):
        check("latest")
