import gc
import os
from pathlib import Path

import pytest

from shoal.worker.snapshots.huge_pages import map_file


@pytest.mark.parametrize("size", [1, (5 << 20) + 3])
def test_a_mapping_shares_the_files_bytes_and_ends_with_its_last_view(size):
    with os.fdopen(os.memfd_create("mapped-by-a-test"), "r+b", buffering=0) as file:
        file.write(content := os.urandom(size))
        data = map_file(file.fileno())
        assert data.tobytes() == content
        data[-1] ^= 0xFF
        assert os.pread(file.fileno(), 1, size - 1)[0] == content[-1] ^ 0xFF
    view, maps = data[:1], Path("/proc/self/maps")
    del data
    gc.collect()
    assert "mapped-by-a-test" in maps.read_text()
    del view
    assert "mapped-by-a-test" not in maps.read_text()
