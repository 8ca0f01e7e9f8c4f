"""Minimise a smooth loss."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int, **options: Any
) -> tuple[np.ndarray, float]:
    """The best `size` values, from zeros, and their loss. `objective` gives a loss and its gradient."""
    from scipy.optimize import minimize

    # NumPy and SciPy each have a pool of threads. On small problems the two only wait for each other.
    with _thread_pools().limit(limits=1, user_api="blas"):
        found = minimize(objective, np.zeros(size), jac=True, method="L-BFGS-B", **options)
    return found.x, float(found.fun)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
