import json
import subprocess
import sys

import jax
import pytest

from shoal.compilation.options import compiler_options
from shoal.job.memory import Memory
from support.processes import WITH_CUDA


@pytest.mark.parametrize("prefetch", [False, True])
def test_xla_knows_the_names_of_the_options_for_gpus(prefetch):
    memory = Memory(gradient_bucket_mb=0.5, prefetch_weights=prefetch)
    options = compiler_options("gpu", memory, "full")
    *buckets, scheduler, pipelining = [*options.values()][-4:]
    assert (buckets, scheduler) == ([2**19, 2**19], prefetch)
    assert pipelining in (prefetch, f"COLLECTIVE_PIPELINING_MODE_{'ON' if prefetch else 'OFF'}")
    assert jax.jit(abs).lower(-1).compile(options)(-1) == 1


@pytest.mark.extended
@pytest.mark.cuda
def test_larger_gradient_buckets_mean_fewer_all_reduces_on_h100s(tmp_path):
    command = [sys.executable, "-m", "support.for_gpu", tmp_path]
    printed = subprocess.check_output(command, env=WITH_CUDA, text=True)
    small_buckets, large_buckets = json.loads(printed.splitlines()[-1])
    assert small_buckets > 3 * large_buckets > 0
