import gc
import os
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from tilewright.runtime.cuda import driver

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["CUDA_CACHE_DISABLE"] = "1"  # on a hit in the driver's cache, NVRTC gives no report of spills


def pytest_configure(config):
    """Workers and other child processes inherit these, so all share one new kernel cache."""
    kernels = TemporaryDirectory(prefix="tilewright-tests-")
    config.add_cleanup(kernels.cleanup)
    os.environ.setdefault("TILEWRIGHT_CACHE_DIR", kernels.name)
    # Idle threads that spin would take the cores from the other worker.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
