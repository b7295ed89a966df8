"""Workers from a fork server that starts before the fabric."""


def enable() -> None:
    raise NotImplementedError


def disable() -> None:
    raise NotImplementedError


def is_enabled() -> bool:
    return False
