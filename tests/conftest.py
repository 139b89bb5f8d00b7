import importlib.metadata
import os
import shutil
import tempfile

import pytest

# Set before JAX starts, and inherited by workers and subprocesses. The models are tiny, so
# compiling is most of the time: it is done without optimisation, and once for all processes.
_OWN_CACHE = "PYTEST_XDIST_WORKER" not in os.environ
if _OWN_CACHE:
    os.environ["SFLM_JAX_CACHE"] = tempfile.mkdtemp(prefix="sflm-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["SFLM_JAX_CACHE"] + "/xla"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        # The older code generator compiles in half the time. Later releases lack the flag.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")


@pytest.fixture(params=["cpu", "gpu"])
def platform(request):
    """Each platform has its own forms of some work, and any machine can run both."""
    from sflm_jax.runtime import platforms

    with platforms.targeting(request.param):
        yield


def pytest_unconfigure():
    if _OWN_CACHE:
        shutil.rmtree(os.environ["SFLM_JAX_CACHE"], ignore_errors=True)
