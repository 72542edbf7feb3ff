"""The errors that users meet. Each carries a message meant to be shown without a traceback."""

EXIT_STOPPED = 75  # not an error: the same command resumes


class ShoalError(Exception):
    exit_code = 1


class JobError(ShoalError, ValueError):
    """Bad input: the message names the key, its value and the remedy."""

    exit_code = 2


class MissingInput(JobError):
    """A file or module that the job names is not on this machine."""


class RunFailed(ShoalError):
    """The run ended with an error that retrying did not cure."""


class StorageError(OSError):
    """The run's storage failed in a way that may pass, as a full disk or an outage does."""


class StoppedUnrecorded(ShoalError):
    """The run was stopped while its storage failed, so the journal does not say so."""

    exit_code = EXIT_STOPPED

    def __init__(self, failure: str) -> None:
        super().__init__(
            f"stopped while the storage fails ({failure}); "
            "the same command resumes from the last checkpoint"
        )


class LeaseLost(ShoalError):
    """Another coordinator took the run over, so this one must write nothing more."""


def first_line(error: BaseException) -> str:
    """Of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300]
