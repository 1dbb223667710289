import os

import pytest
import torch

pytest.register_assert_rewrite("support.harness")
os.environ["TORCH_RELAX_DIV_CACHE"] = ""  # A test must build what it checks.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def default_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
