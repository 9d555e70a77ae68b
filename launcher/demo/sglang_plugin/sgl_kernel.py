"""SGLang imports its GPU kernels even where PyTorch does all the work. Here each name imports, and fails if called."""

from collections.abc import Callable
from typing import NoReturn

__path__: list[str] = []


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(f"The demo's SGLang has no kernel {name}. Install SGLang itself for this model.")

    return missing
