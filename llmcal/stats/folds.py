"""Put one task's questions in an order that does not depend on the file's, and deal them into folds."""

import zlib

import numpy as np

from llmcal.stats.batch import FOLDS, SEED

# Rows are sorted by a weighted sum of their values. The constants are arbitrary, and irrational so that
# unlike rows do not tie. They decide the folds, so changing one would move every stored "after" figure.
WEIGHT_OFFSET = 3.141592653589793
ABSENT_OPTION = 2.718281828459045
LABEL_WEIGHT = 0.5772156649015329


def sort_keys(logp: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(n,): equal only for rows that are alike."""
    weights = 1 / np.sqrt(np.arange(logp.shape[1]) + WEIGHT_OFFSET)
    values = np.where(logp > -np.inf, logp, ABSENT_OPTION)
    values *= weights
    return values.sum(axis=1) + LABEL_WEIGHT * labels


def by_text(question_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order, and the folds in that order. Duplicates of a question share a fold."""
    order = np.lexsort([keys, question_keys])
    return order, (question_keys[order] % FOLDS).astype(int)


def dealt(keys: np.ndarray, labels: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order, and balanced folds in that order, for rows without text.

    Equal scores are not duplicates, and a hash of the outcome would sort the folds by outcome. With one
    seed for all data, the same ranks would always be held out, which is no random sample and voids the
    guarantees. So the seed follows the data: its whole numbers, which rounding leaves alone.
    """
    order = np.argsort(keys)
    digest = zlib.crc32(np.stack([labels[order], answers[order]]).astype("<i4").tobytes())
    return order, np.random.default_rng([SEED, digest]).permutation(len(order)) % FOLDS
