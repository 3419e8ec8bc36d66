"""Text files, as editors and shells really save them."""

import codecs


def as_text(content: bytes) -> str:
    """The text without its byte-order mark. It is UTF-8, unless the mark says UTF-16, as PowerShell's does."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
