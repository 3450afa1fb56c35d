"""Text from a file or from another library, made safe to show."""


def printable(text: str, *, multiline: bool = False) -> str:
    """Replace each unprintable character by its Python escape, such as `\\x1b`.

    A terminal acts on such characters, and XML cannot hold most of them. `multiline` keeps line
    feeds and tabs.
    """
    kept = "\n\t" if multiline else ""
    return "".join(
        char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text
    )


def describe(error: BaseException) -> str:
    """The type of an exception, and the start of its message."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
