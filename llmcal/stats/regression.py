"""Regularised linear models."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from llmcal.stats.batch import log_softmax

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # of a ridge regression, for each standardised feature


class Ridge:
    """Ridge regression on standardised features, with exact leave-one-out predictions for each penalty."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        """x (n, d), y (n, K)"""
        x = x.astype(np.float32)
        self.centre, spread = x.mean(axis=0), x.std(axis=0)
        self.scale = np.where(spread > 1e-6, spread, np.inf)  # a constant feature gets no weight
        self.x = (x - self.centre) / self.scale
        self.y = y - y.mean(axis=0)
        n, d = self.x.shape
        # The smaller of the two Gram matrices has all that is needed.
        gram = self.x @ self.x.T if n <= d else self.x.T @ self.x
        energy, vectors = np.linalg.eigh(gram.astype(float))
        kept = energy > 1e-5 * energy.max()
        self.energy, vectors = energy[kept], vectors[:, kept]
        self.basis = vectors if n <= d else self.x @ (vectors / np.sqrt(self.energy))  # (n, rank)
        self.projected = self.basis.T @ self.y

    def left_out(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each penalty, and what a fit on the other rows predicts for each row (n, K), less their mean."""
        n, d = self.x.shape
        for penalty in PENALTIES:
            kept = self.energy / (self.energy + penalty * d)
            leverage = self.basis**2 @ kept + 1 / n
            residuals = self.y - self.basis @ (kept[:, None] * self.projected)
            predicted = self.y - residuals / (1 - leverage)[:, None]
            yield penalty, predicted + self.y / (n - 1)

    def weights(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """(K, d) and (K,), on the features as they were given."""
        dual = self.basis @ (self.projected / (self.energy + penalty * self.x.shape[1])[:, None])
        weights = (dual.T @ self.x) / self.scale
        return weights, -weights @ self.centre


def blend(terms: np.ndarray, labels: np.ndarray, bias_sigma: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Weights of 0 or more (m,) and biases (K,) for logits made of m terms (m, n, K); and the loss."""
    count, n, width = terms.shape
    rows = np.arange(n)
    spread = np.maximum(terms.std(axis=2).mean(axis=1), 1e-9)
    terms = terms / spread[:, None, None]
    # A wide prior keeps the weights finite where every answer is right.
    precision = np.concatenate([np.full(count, 0.1), np.full(width, bias_sigma**-2)])

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        logp = log_softmax(np.tensordot(values[:count], terms, 1) + values[count:])
        residuals = np.exp(logp)
        residuals[rows, labels] -= 1
        gradient = np.concatenate([np.tensordot(terms, residuals, 2), residuals.sum(axis=0)])
        loss = precision @ values**2 / 2 - logp[rows, labels].sum()
        return loss / n, (gradient + precision * values) / n

    bounds = [(0, None)] * count + [(None, None)] * width
    found, loss = minimise(objective, count + width, bounds=bounds)
    return found[:count] / spread, found[count:], loss


def logistic(x: np.ndarray, y: np.ndarray, sigma: float = 1.0) -> tuple[np.ndarray, float, float]:
    """Weights (m,), the intercept and the loss, for features (n, m).

    Each standardised weight has a Gaussian prior of this width.
    """
    centre, spread = x.mean(axis=0), x.std(axis=0)
    scale = np.where(spread > 1e-9, spread, np.inf)
    design = np.column_stack([(x - centre) / scale, np.ones(len(x))])
    precision = np.append(np.full(x.shape[1], sigma**-2), 0.1)

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        z = design @ values
        loss = (np.logaddexp(0, z) - y * z).sum() + precision @ values**2 / 2
        return loss / len(x), (design.T @ (expit(z) - y) + precision * values) / len(x)

    found, loss = minimise(objective, design.shape[1], tol=1e-10)
    weights = found[:-1] / scale
    return weights, float(found[-1] - weights @ centre), loss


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
