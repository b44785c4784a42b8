"""Which torch is installed."""

import torch
from packaging.version import Version


def is_torch_equal(target: str) -> bool:
    """Whether torch is that release. 2.6.0+cpu and 2.6.0.post1 are 2.6.0; a dev build or release candidate is not."""
    installed = _installed()
    release = installed.public if installed.is_prerelease else installed.base_version
    return Version(target) in (installed, Version(installed.public), Version(release))


def is_torch_equal_or_newer(target: str) -> bool:
    """Whether torch is at least `target`. Dev builds come before their release; "2.6.0.dev" takes them in."""
    return _installed() >= Version(target)


def supports_xpu_graph() -> bool:
    """Whether this torch is new enough to capture graphs on an XPU. It does not ask whether there is one."""
    return is_torch_equal_or_newer("2.11.0.dev")


def _installed() -> Version:
    return Version(str(torch.__version__))
