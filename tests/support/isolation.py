"""A command in a network namespace that has only loopback, and what it did there."""

import ipaddress
import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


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


def _watch(findings, *command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    process, listening = subprocess.Popen(command), set()
    while process.returncode is None:
        listening |= {
            c.laddr.ip for c in psutil.net_connections() if c.status in ("LISTEN", "NONE")
        }
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
    Path(findings).write_text(json.dumps([sorted(listening), _tries()]))
    return process.returncode


if __name__ == "__main__":
    sys.exit(_watch(*sys.argv[1:]))
