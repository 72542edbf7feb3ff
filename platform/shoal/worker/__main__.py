"""Does its imports, waits as a spare until an assignment arrives, and then trains.

python -m shoal.worker REPORT_FD TRAINER IMPORT_ROOT
"""

import ctypes
import faulthandler
import os
import signal
import sys
import threading

from shoal.worker.channel import Channel

_PR_SET_PDEATHSIG = 1


def main(report_fd: int, trainer_name: str, import_root: str) -> None:
    if sys.platform == "linux":  # this works even on a process that is stuck or suspended
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    sys.path.append(import_root)
    channel = Channel(os.fdopen(report_fd, "w"))
    orphan_watch = threading.Thread(target=_exit_when_input_closes)
    with channel.reporting_errors():
        from shoal.messages import Assignment
        from shoal.trainer import find_trainer
        from shoal.worker.loop import train

        trainer = find_trainer(trainer_name)
        if line := sys.stdin.buffer.readline():
            orphan_watch.start()
            train(Assignment.model_validate_json(line), trainer, channel)
    # The host ends this process. Leaving earlier would abort the ranks that are still saving.
    _exit_when_input_closes()


def _exit_when_input_closes() -> None:
    while os.read(sys.stdin.fileno(), 1 << 16):
        pass
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
