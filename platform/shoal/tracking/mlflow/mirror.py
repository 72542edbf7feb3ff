"""The process that follows a journal and copies it to MLflow, until its input closes."""

import atexit
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path

from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import latest_number
from shoal.storage.redaction import without_credentials
from shoal.tracking.history import load_history

_SEND_EVERY_S = 5.0
_REPORT_EVERY_S = 60.0  # less often if it is slow to make
_BACKGROUND_NICENESS = 10  # any nicer, and a busy machine would starve it
_GC_THRESHOLD = 50_000  # MLflow's imports make many objects and little garbage


def main(directory: RunDirectory, launch: int, uri: str) -> int:
    _set_niceness(_BACKGROUND_NICENESS)
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # the last collection would hold the command up for nothing
    from shoal.tracking.mlflow.follower import Follower

    def exit_if_replaced() -> None:
        if latest_number(directory.lease) != launch:  # the next launch has its own mirror
            sys.exit(0)

    closed = threading.Event()
    threading.Thread(target=_set_at_end_of_input, args=[closed], daemon=True).start()
    follower, warned, report_at = None, False, 0.0
    while True:
        last_round = closed.is_set()
        try:
            exit_if_replaced()
            # MLflow prints links, and standard output is for warnings.
            with redirect_stdout(sys.stderr):
                if not follower:
                    latest = load_history(directory.journal).launch
                    if latest and latest.launch == launch:  # or else it is yet to be flushed
                        follower = Follower(directory.journal, uri, latest)
                if follower:
                    follower.catch_up(last_round, exit_if_replaced)
                    if (began := time.monotonic()) >= report_at or last_round:
                        _attach_report(follower.attach_report)
                        report_at = began + max(_REPORT_EVERY_S, 100 * (time.monotonic() - began))
        except Exception as error:
            print(without_credentials(traceback.format_exc()), file=sys.stderr)
            if not warned:
                _warn(uri, error)
            if last_round:
                return 1
            warned = True
        else:
            if last_round:
                return 0
            warned = False
        closed.wait(_SEND_EVERY_S)


def _attach_report(attach: Callable[[], None]) -> None:
    try:
        attach()
    except Exception:  # the metrics were sent, so this deserves no warning
        print(without_credentials(traceback.format_exc()), file=sys.stderr)


def _set_at_end_of_input(closed: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    _set_niceness(0)  # training is over, and the command is waiting
    closed.set()


def _set_niceness(niceness: int) -> None:
    """Sets the niceness of this process and of its Linux autogroup, as far as is permitted."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, os.getpid(), niceness)
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(niceness))


def _warn(uri: str, error: Exception) -> None:
    cause: BaseException = error
    while earlier := cause.__cause__ or cause.__context__:  # under three libraries' wrappers
        cause = earlier
    reason = " ".join(without_credentials(str(cause)).split())[:200]
    if "code 403" in str(error):
        reason = "it answers 403; check the credentials and the server's --allowed-hosts"
    text = f"cannot write to MLflow at {uri} ({reason}). Nothing is lost: the metrics follow later"
    with suppress(BrokenPipeError):
        print(without_credentials(text), flush=True)


if __name__ == "__main__":
    sys.exit(main(RunDirectory(sys.argv[1]), int(sys.argv[2]), os.environ["MLFLOW_TRACKING_URI"]))
