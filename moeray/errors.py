"""The errors that users meet. Each message names the cause and the way out."""


class StartupError(Exception):
    """The engine cannot start with this model, these settings or this hardware."""


class Replaced(Exception):
    """Another command has taken this server's place on the cluster."""
