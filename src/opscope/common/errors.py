"""The one exception for problems that the user can fix."""


class OpscopeError(Exception):
    """Bad input or usage. The message is one line that names the cause and the remedy."""
