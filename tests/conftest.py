import os
from pathlib import Path

import hypothesis
import pytest

for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "FORCE_COLOR"):
    os.environ.pop(name, None)
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "16",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # tiny models: compiling is the cost
    "PYTHONPATH": str(Path(__file__).parent),  # for the trainers in support/
    # Nothing may look beyond this machine.
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_SKIP_MDS_QUERY": "1",
}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session", autouse=True)
def machine_cache(tmp_path_factory):
    os.environ["SHOAL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
