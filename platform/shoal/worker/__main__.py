"""A host's fork server: does the imports once, and then forks each of the host's workers.

python -m shoal.worker IMPORT_ROOT

Standard input is a socket, which first brings the job as a line of JSON. Each request after that
carries four open files: a worker's input, its reports, its log and its link to the snapshots.
The answers are 0 once ready, and then each worker's process id and exit code.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from shoal import user_code
from shoal.job.schema import Job
from shoal.trainer import Model
from shoal.worker.channel import Channel
from shoal.worker.protocol import FORK_ANSWER, Assignment

_PR_SET_PDEATHSIG = 1


def serve(import_root: str) -> None:
    _die_with_parent()
    # Notice of preemption may go to every process of a machine, and the worker must outlive it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    user_code.add_to_path(import_root)
    sys.breakpointhook = user_code.ignore_breakpoint
    job, shapes = Job.model_validate_json(sys.stdin.buffer.readline()), None
    gc.disable()  # imports make many objects and little garbage
    with suppress(Exception):  # the worker does the same work, and reports any error
        from shoal.worker.generation import preload

        shapes = preload(job)
    gc.freeze()  # or each worker's collector would walk, and so copy, all that is imported
    gc.enable()

    host = socket.socket(fileno=sys.stdin.fileno())
    host.sendall(FORK_ANSWER.pack(0))
    while files := socket.recv_fds(host, 1, 4)[1]:
        if (pid := os.fork()) == 0:
            _work(shapes, *files)
        with suppress(ProcessLookupError):
            os.setpgid(pid, pid)
        for file in files:
            os.close(file)
        host.sendall(FORK_ANSWER.pack(pid))
        host.sendall(FORK_ANSWER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _work(shapes: Model | None, input_pipe: int, reports: int, log: int, link: int) -> NoReturn:
    _die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for file, standard in ((input_pipe, 0), (log, 1), (log, 2)):
        os.dup2(file, standard)
    channel = Channel(os.fdopen(reports, "w"))
    with channel.reporting_errors():
        from shoal.worker.generation import train

        assignment = Assignment.model_validate_json(sys.stdin.buffer.readline())
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()
        train(assignment, shapes, channel, Connection(link))
    # The host ends this process. Leaving earlier would abort the ranks that are still saving.
    _exit_when_input_closes()


def _die_with_parent() -> None:
    if sys.platform == "linux":  # this works even on a process that is stuck or suspended
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _exit_when_input_closes() -> NoReturn:
    while os.read(sys.stdin.fileno(), 1 << 16):
        pass
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1])
