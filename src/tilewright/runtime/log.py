"""One ladder of verbosity, set by TILEWRIGHT_DEBUG."""

import os
import sys

CHOICES, TIMINGS, SOURCE = 1, 2, 3


def log(level: int, message: object) -> None:
    setting = os.environ.get("TILEWRIGHT_DEBUG", "")
    if setting.isdecimal() and int(setting) >= level:
        print(f"tilewright: {message}", file=sys.stderr)
