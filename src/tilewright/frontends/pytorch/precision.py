"""PyTorch's TF32 flags. Matmul and cuDNN have one each, in an old spelling and, from 2.9 on, a new one.

Reading the old one raises once the new one has been set. The new one always tells the truth.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewright.graph.builder import Precisions


def _flags(new: Any, old: Any) -> tuple[Any, str]:
    return (new, "fp32_precision") if hasattr(torch.backends, "fp32_precision") else (old, "allow_tf32")


def _conv_flag() -> tuple[Any, str]:
    return _flags(getattr(torch.backends.cudnn, "conv", None), torch.backends.cudnn)


def precisions() -> Precisions:
    flags = _flags(torch.backends.cuda.matmul, torch.backends.cuda.matmul), _conv_flag()
    return Precisions(*("tf32" if getattr(*flag) in ("tf32", True) else None for flag in flags))


@contextmanager
def conv_precision(precision: str | None) -> Iterator[None]:
    owner, name = _conv_flag()
    before = getattr(owner, name)
    setattr(owner, name, bool(precision) if name == "allow_tf32" else precision or "ieee")
    try:
        yield
    finally:
        setattr(owner, name, before)
