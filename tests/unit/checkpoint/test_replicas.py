import json
import subprocess
import sys

import jax
import pytest

from shoal.checkpoint import replicas
from support.processes import free_port


@pytest.mark.parametrize(
    ("shape", "spec", "chunk", "expected"),
    [
        ((8, 64), (), (1, 64), ("data", None)),
        ((8, 64), ("fsdp",), (1, 64), (("fsdp", "data"), None)),
        ((8, 64), (), (8, 16), (None, "data")),  # halving the rows would read every chunk twice
        ((7, 64), (), (1, 64), (None, None)),
        ((8, 64), (None, "fsdp"), (8, 32), (None, "fsdp")),
    ],
)
def test_replicas_split_an_array_between_its_chunks(shape, spec, chunk, expected):
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("data", "fsdp")), jax.P(*spec))
    array = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)
    assert replicas._split_further(array, ["data"], chunk).spec == jax.P(*expected)


@pytest.mark.long
@pytest.mark.promise(2)
def test_two_replicas_read_half_each_and_both_learn_of_damage(tmp_path):
    command = [sys.executable, "-m", "support.replica_host", tmp_path, f"127.0.0.1:{free_port()}"]
    hosts = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [host.wait(timeout=600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    size = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/2/**/chunks-*"))
    for rank in "01":
        result = json.loads((tmp_path / f"result-{rank}.json").read_text())
        assert result["exact"]
        assert result["save"] < 0.02 * size
        assert 0.49 * size < result["restore"] < 0.52 * size
        assert "the chunk large/" in result["damage"]
