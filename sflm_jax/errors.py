"""The exceptions that the command line shows as one message."""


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


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
