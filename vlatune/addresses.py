"""A server's address may hold a password. Only the connection itself ever gets that."""

import re

LOGIN = re.compile(r"(?<=://).*@")  # up to the last @, since a password may hold one
SECRET_PARAMETER = re.compile(r"(?i)([?&][^=&]*(?:key|token|secret|pass|auth|sig)[^=&]*=)[^&]*")


def is_server(name: str) -> bool:
    return name.strip().lower().startswith(("ws://", "wss://", "tcp://"))


def without_secrets(address: str) -> str:
    """The address as it may be shown and stored. Any other name is given back as it is."""
    if "://" not in address:
        return address
    return SECRET_PARAMETER.sub(r"\1", LOGIN.sub("", address))
