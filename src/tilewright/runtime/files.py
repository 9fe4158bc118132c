"""Writes that are all or nothing."""

from pathlib import Path
from secrets import token_hex


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, even if this process dies."""
    draft = path.parent / f".draft-{token_hex(8)}"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
