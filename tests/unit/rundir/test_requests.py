import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.rundir import requests


def test_a_request_reaches_its_own_launch_once(tmp_path):
    requests.send(tmp_path, 1, {"stop": True})
    requests.send(tmp_path, 2, {"resize": 3})
    assert [requests.receive(tmp_path, 2) for _ in range(2)] == [[{"resize": 3}], []]


def test_requests_of_any_size_and_of_shoal_0_1_arrive_in_order(tmp_path):
    (tmp_path / "000001-1700000000000000000-0123abcd.json").write_text('{"stop":true}')
    sent = [{"uncordon": "f" * 56}, {"note": "é/." * 200}, {"resize": 2}]
    for request in sent:
        requests.send(tmp_path, 1, request)
    assert requests.receive(tmp_path, 1) == [{"stop": True}, *sent]


def test_an_error_half_way_loses_no_request(tmp_path, monkeypatch):
    for slices in (1, 2):
        requests.send(tmp_path, 1, {"resize": slices})
    unlink, second = Path.unlink, max(tmp_path.iterdir())

    def stale(path, missing_ok):
        if path == second:
            raise OSError(errno.ESTALE, "Stale file handle")
        unlink(path, missing_ok)

    with monkeypatch.context() as outage:
        outage.setattr(Path, "unlink", stale)
        assert requests.receive(tmp_path, 1) == [{"resize": 1}]
    assert requests.receive(tmp_path, 1) == [{"resize": 2}]


def test_on_a_full_disk_a_lease_is_seen_and_released_and_requests_arrive(tmp_path):
    program = """
import contextlib, sys
from shoal.rundir import directory, lease, requests
(run := directory.RunDirectory(sys.argv[1])).create()
with lease.hold(run.lease, 1):
    with contextlib.suppress(OSError):
        (run.root / "filler").write_bytes(bytes(1 << 20))
    requests.send(run.requests, 1, {"uncordon": "f" * 56})
    sizes = [path.stat().st_size for path in run.requests.iterdir()]
    print(sizes, lease.is_held(run.lease, 1), requests.receive(run.requests, 1))
print(lease.is_held(run.lease, 1))
"""
    script = 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@" "$0"'
    inside = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], check=False).returncode:
        pytest.skip("this machine allows no mount namespace")
    output = subprocess.check_output([*inside, sys.executable, "-c", program], text=True)
    assert output == f"[0] True {[{'uncordon': 'f' * 56}]}\nFalse\n"
