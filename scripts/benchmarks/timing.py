import time
from collections.abc import Callable


def timed(action: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def show(measure: str, values: dict[str, float], unit: str, peer: str, target: float) -> None:
    """The first value is ours."""
    ratio = next(iter(values.values())) / values[peer]
    figures = ", ".join(f"{name} {value:.4g} {unit}" for name, value in values.items())
    print(
        f"{measure}: {figures}\n  {ratio:.3f} x {peer}; target {target}: {'met' if ratio <= target else 'MISSED'}",
        flush=True,
    )
