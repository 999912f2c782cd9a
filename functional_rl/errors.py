"""The one exception that the library raises for input it cannot use."""


class InputError(ValueError):
    """An argument, setting, space or file is unusable. The message names the cause."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
