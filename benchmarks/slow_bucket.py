"""MinIO on loopback, behind a proxy that delays each request and counts the replies' bytes."""

import os
import secrets
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MINIO = Path(__file__).parents[1] / ".venv-minio/bin/minio"


class SlowProxy:
    def __init__(self, port: int) -> None:
        self.delay_s, self.replies = 0.0, list[tuple[int, int]]()  # bytes of headers and of content
        self._listener, self._port = socket.create_server(("127.0.0.1", 0), backlog=256), port
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            client, server = (
                self._listener.accept()[0],
                socket.create_connection(("127.0.0.1", self._port)),
            )
            for arguments in (
                (client, server, lambda _: time.sleep(self.delay_s)),
                (server, client, self._count),
            ):
                threading.Thread(target=_forward, args=arguments, daemon=True).start()

    def _count(self, chunk: bytes) -> None:
        headers = chunk.index(b"\r\n\r\n") + 4 if chunk.startswith(b"HTTP/1.1 ") else 0
        self.replies.append((headers, len(chunk) - headers))


def _forward(source: socket.socket, target: socket.socket, before: Callable[[bytes], None]) -> None:
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while chunk := source.recv(1 << 20):
            before(chunk)
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def slow_bucket(folder: Path) -> Iterator[SlowProxy]:
    """Serves `s3://bucket` to this process and its children."""
    (folder / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, secret = probe.getsockname()[1], secrets.token_hex(16)
    settings = {"ROOT_USER": "shoal", "ROOT_PASSWORD": secret, "UPDATE": "off", "BROWSER": "off"}
    variables = {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(folder)}
    command = [str(MINIO), "server", str(folder), f"--address=127.0.0.1:{port}", "--quiet"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as minio:
        try:
            while not _is_ready(port):
                assert minio.poll() is None, "MinIO did not start"
                time.sleep(0.2)
            proxy = SlowProxy(port)
            os.environ.update(
                AWS_ACCESS_KEY_ID="shoal",
                AWS_SECRET_ACCESS_KEY=secret,
                AWS_ENDPOINT_URL=proxy.url,
                AWS_EC2_METADATA_DISABLED="true",
            )
            yield proxy
        finally:
            minio.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return bool(urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"))
    return False
