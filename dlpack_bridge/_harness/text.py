"""Text from a library under test, made safe to show."""

import re

# Terminals act on these, XML cannot hold most of them, and UTF-8 has no lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    """Control characters become Python escapes, except for tabs and line feeds."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def describe(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"


def markdown_cell(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text).replace("\n", r"\n"))
