"""A command in a network namespace that has only loopback, and what it did there."""

import fcntl
import ipaddress
import json
import re
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_TCP_LISTEN = "0A"


def run_isolated(command, **options):
    """Also gives the addresses that were listened on, and the tries to reach anything else."""
    with tempfile.NamedTemporaryFile("r") as findings:
        inside = [sys.executable, "-P", __file__, findings.name, *command]
        namespace = ["unshare", "--net", "--map-root-user", *inside]
        done = subprocess.run(namespace, capture_output=True, text=True, check=False, **options)
        found = findings.read()
    assert found, done.stderr
    addresses, tries = json.loads(found)
    addresses = map(ipaddress.ip_address, addresses)
    return done, {getattr(ip, "ipv4_mapped", None) or ip for ip in addresses}, tries


def _tries():
    """The kernel counts each address without a route, and each query to an absent resolver."""
    names, values = (
        " ".join(Path("/proc/net/snmp").read_text().splitlines()[first::2]).split()
        for first in (0, 1)
    )
    counted = [v for n, v in zip(names, values, strict=True) if n in ("OutNoRoutes", "NoPorts")]
    with suppress(FileNotFoundError):
        counted += re.findall(r"Ip6OutNoRoutes\s+(\d+)", Path("/proc/net/snmp6").read_text())
    return sum(map(int, counted))


def _listening():
    """The namespace's own tables: psutil would also walk every process's open files."""
    for table in (Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")):
        if table.exists():
            for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
                if state == _TCP_LISTEN or table.name.startswith("udp"):
                    words = re.findall(".{8}", local.partition(":")[0])
                    packed = b"".join(struct.pack("=I", int(word, 16)) for word in words)
                    yield str(ipaddress.ip_address(packed))


def _watch(findings, *command):
    with socket.socket() as any_socket:  # as `ip link set lo up` does
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    process, listening = subprocess.Popen(command), set()
    while process.returncode is None:
        listening.update(_listening())
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
    Path(findings).write_text(json.dumps([sorted(listening), _tries()]))
    return process.returncode


if __name__ == "__main__":
    sys.exit(_watch(*sys.argv[1:]))
