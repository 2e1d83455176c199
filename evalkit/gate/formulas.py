"""Scores that are no ratio, and at most 1. BLEU and chrF take summed counts, one set per row."""

import numpy as np
from scipy import sparse


def class_counts(counts: np.ndarray, classes: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """For each sample and class: its hits, and its predictions plus references.

    A row of `counts` is the numbers of the right class and the predicted one, or else hits,
    predictions and references for every class. Sparse, as there may be thousands of classes.
    """
    if counts.shape[1] != 2:
        hits, predicted, actual = np.split(counts, 3, axis=1)
        return sparse.csr_array(hits), sparse.csr_array(predicted + actual)
    right, said = counts.astype(int).T
    rows, shape = np.arange(len(counts)), (len(counts), classes)
    hits = sparse.csr_array((1.0 * (right == said), (rows, right)), shape)
    both = np.tile(rows, 2), np.concatenate([right, said])
    return hits, sparse.csr_array((np.ones(2 * len(rows)), both), shape)


def macro_f1(hits: np.ndarray, seen: np.ndarray) -> float:
    """From the sums for each class. Only classes that occur count."""
    return float(_ratio(_ratio(2 * hits, seen).sum(), (seen > 0).sum()))


def macro_f1_after(
    hits: np.ndarray, seen: np.ndarray, more_hits: sparse.csr_array, more_seen: sparse.csr_array
) -> np.ndarray:
    """The score were each row of changes alone added to the sums."""
    rows, classes = (abs(more_hits) + abs(more_seen)).nonzero()
    own = _ratio(2 * hits, seen)
    totals, present = (np.full(more_hits.shape[0], float(x.sum())) for x in (own, seen > 0))
    if len(rows):
        new_seen = seen[classes] + more_seen[rows, classes]
        new_own = _ratio(2 * (hits[classes] + more_hits[rows, classes]), new_seen)
        np.add.at(totals, rows, new_own - own[classes])
        np.add.at(present, rows, 1.0 * (new_seen > 0) - (seen[classes] > 0))
    return _ratio(totals, present)


def f1(sums: np.ndarray) -> np.ndarray:
    """Counts: matching, predicted and reference entities."""
    return _ratio(2 * sums[..., 0], sums[..., 1] + sums[..., 2])


def standard_ranks(scores: np.ndarray) -> np.ndarray:
    """Each column's ranks, with ties sharing theirs, at a mean of 0 and a variance of 1."""
    ranks = np.stack([_sums_above(own, np.ones(len(own))) for own in scores.T], axis=1)
    return _ratio(ranks.mean(axis=0) - ranks, ranks.std(axis=0))


def rank_influences(scores: np.ndarray) -> np.ndarray:
    """Each sample's pull on Spearman's correlation: by its own ranks, and by moving the others'."""
    wanted, given = standard_ranks(scores).T
    rho, count = (wanted * given).mean(), len(scores)
    pull = wanted * given - rho * (wanted**2 + given**2) / 2
    for column, own, other in zip(scores.T, (wanted, given), (given, wanted), strict=True):
        spread = _sums_above(column, np.ones(count)).std()
        pull += _ratio(_sums_above(column, other - rho * own), spread)
    return pull - pull.mean()


def _sums_above(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each key, the sum of the values at larger keys, and half of those at its own."""
    places = np.unique(keys, return_inverse=True)[1]
    sums = np.bincount(places, values)
    return (sums.sum() - sums.cumsum() + sums / 2)[places]


def bleu(sums: np.ndarray) -> np.ndarray:
    """Counts: matching 1- to 4-grams, predicted 1- to 4-grams, and the two lengths."""
    hits, totals, length, wanted = sums[..., :4], sums[..., 4:8], sums[..., 8], sums[..., 9]
    # sacrebleu's default smoothing: the k-th order with no match counts as 2^-k matches.
    smoothed = np.where(hits > 0, hits, 0.5 ** np.cumsum(hits <= 0, axis=-1))
    precision = _ratio(smoothed, totals).prod(axis=-1) ** 0.25
    brevity = np.exp(np.minimum(0, 1 - _ratio(wanted, length)))
    return precision * brevity * hits.any(axis=-1)


def chrf(sums: np.ndarray) -> np.ndarray:
    """Counts: matching, predicted and reference character 1- to 6-grams. Recall weighs twice."""
    hits, predicted, actual = np.split(sums, 3, axis=-1)
    orders = ((predicted > 0) & (actual > 0)).sum(axis=-1)
    precision = _ratio(_ratio(hits, predicted).sum(axis=-1), orders)
    recall = _ratio(_ratio(hits, actual).sum(axis=-1), orders)
    return _ratio(5 * precision * recall, 4 * precision + recall)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), 0.0)
