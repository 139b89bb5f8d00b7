"""The one exception for faults that the user can mend."""


class UserError(ValueError):
    """Bad input. The message names the cause and a way out; the command line shows it alone."""
