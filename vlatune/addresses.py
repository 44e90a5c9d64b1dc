"""Recognize a server's address, and remove its secrets before it is shown or stored."""

import re

# "user:password@". The match runs to the last @, because a password may contain one.
LOGIN = re.compile(r"(?<=://).*@")
# A query parameter such as "?api_key=VALUE". The group is everything before the value.
SECRET_PARAMETER = re.compile(r"(?i)([?&][^=&]*(?:key|token|secret|pass|auth|sig)[^=&]*=)[^&]*")


def is_server(name: str) -> bool:
    """Return whether a `--model` value is the address of a websocket or ZeroMQ server."""
    return name.strip().lower().startswith(("ws://", "wss://", "tcp://"))


def without_secrets(address: str) -> str:
    """Remove the login and any secret query values. A name that is not a URL is unchanged."""
    if "://" not in address:
        return address
    without_login = LOGIN.sub("", address)
    return SECRET_PARAMETER.sub(r"\1", without_login)
