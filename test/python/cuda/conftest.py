import pytest

import attention_kernels


@pytest.fixture(autouse=True)
def contracts():
    """Every test here also holds attention's calls to what their kernels assume."""
    with attention_kernels.enforced():
        yield
