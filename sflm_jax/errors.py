"""The exceptions that the command line shows as one message, and its exit statuses."""

TRY_AGAIN = 75  # An outage or a lost host. Launchers restart on it, but not on 1.
CRASHED = 99  # One of several hosts met an unknown error. Slurm reports the highest status.


class UserError(ValueError):
    """Bad input. The message names the cause and a way out; the command line shows it alone."""


class TransientError(Exception):
    """A fault that is likely to pass, such as an outage. Launchers start the run again.

    It is no OSError or ValueError, so code that reports those as bad input lets it through.
    """


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command resumes.")
        self.signal = signal


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
