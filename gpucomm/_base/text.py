"""Text that comes from outside, made safe for a terminal."""


def printable(text: str) -> str:
    """Control characters, and bytes that are no text, become Python's escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
