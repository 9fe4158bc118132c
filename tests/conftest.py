import os

import pytest
from hypothesis import HealthCheck, settings

from tilewright.runtime.cuda import driver

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["CUDA_CACHE_DISABLE"] = "1"  # on a hit in the driver's cache, NVRTC gives no report of spills


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ.setdefault("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
