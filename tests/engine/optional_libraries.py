"""Features that only earlier releases of torch support. `make test-lowest` runs their tests."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
requires_torchscript = pytest.mark.skipif(
    not HAS_TORCHSCRIPT, reason=f"torch {torch.__version__} has no TorchScript"
)


def import_monai_networks():
    """Return `monai.networks.nets`, or skip the test. MONAI 1.6 needs TorchScript on import."""
    if not HAS_TORCHSCRIPT:
        pytest.skip(f"MONAI does not import under torch {torch.__version__}")
    return pytest.importorskip("monai.networks.nets")
