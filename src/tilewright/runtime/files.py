"""Writes that are all or nothing."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, even if this process dies."""
    draft = path.parent / f".draft-{os.urandom(8).hex()}"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
