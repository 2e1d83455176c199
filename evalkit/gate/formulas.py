"""Scores that are no ratio, and at most 1. BLEU and chrF take summed counts, one set per row."""

import numpy as np
from scipy import sparse


def class_counts(counts: np.ndarray, classes: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the hits, and the predictions plus references, for each sample and class.

    A row of `counts` is the numbers of the right class and the predicted one, or else hits,
    predictions and references for every class. Sparse, as there may be thousands of classes.
    """
    if counts.shape[1] != 2:
        hits, predicted, actual = np.split(counts, 3, axis=1)
        return sparse.csr_array(hits), sparse.csr_array(predicted + actual)
    labels, answers = counts.astype(int).T
    rows, shape = np.arange(len(counts)), (len(counts), classes)
    hits = sparse.csr_array(((labels == answers).astype(float), (rows, labels)), shape)
    both = np.tile(rows, 2), np.concatenate([labels, answers])
    return hits, sparse.csr_array((np.ones(2 * len(rows)), both), shape)


def macro_f1(hits: np.ndarray, seen: np.ndarray) -> float:
    """Return the macro F1 from the sums for each class. Only classes that occur count."""
    return float(_ratio(_ratio(2 * hits, seen).sum(), (seen > 0).sum()))


def macro_f1_after(
    hits: np.ndarray, seen: np.ndarray, more_hits: sparse.csr_array, more_seen: sparse.csr_array
) -> np.ndarray:
    """Return, for each row of changes, the score were it alone added to the sums."""
    rows, classes = (abs(more_hits) + abs(more_seen)).nonzero()
    class_f1 = _ratio(2 * hits, seen)
    totals, present = (np.full(more_hits.shape[0], float(x.sum())) for x in (class_f1, seen > 0))
    if len(rows):
        new_seen = seen[classes] + more_seen[rows, classes]
        new_f1 = _ratio(2 * (hits[classes] + more_hits[rows, classes]), new_seen)
        np.add.at(totals, rows, new_f1 - class_f1[classes])
        np.add.at(present, rows, (new_seen > 0).astype(float) - (seen[classes] > 0))
    return _ratio(totals, present)


def f1(sums: np.ndarray) -> np.ndarray:
    """Return F1 from the counts of matching, predicted and reference entities."""
    return _ratio(2 * sums[..., 0], sums[..., 1] + sums[..., 2])


def standard_ranks(scores: np.ndarray) -> np.ndarray:
    """Return each column's ranks, with ties sharing theirs, scaled to mean 0 and variance 1."""
    ranks = np.stack([_sums_above(column, np.ones(len(column))) for column in scores.T], axis=1)
    return _ratio(ranks.mean(axis=0) - ranks, ranks.std(axis=0))


def rank_influences(scores: np.ndarray) -> np.ndarray:
    """Return each sample's pull on Spearman's correlation, by its ranks and by moving others'."""
    wanted, given = standard_ranks(scores).T
    rho, count = (wanted * given).mean(), len(scores)
    pull = wanted * given - rho * (wanted**2 + given**2) / 2
    for column, ranks, other_ranks in zip(scores.T, (wanted, given), (given, wanted), strict=True):
        spread = _sums_above(column, np.ones(count)).std()
        pull += _ratio(_sums_above(column, other_ranks - rho * ranks), spread)
    return pull - pull.mean()


def _sums_above(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each key, the sum of the values at larger keys and half of those at its own."""
    places = np.unique(keys, return_inverse=True)[1]
    sums = np.bincount(places, values)
    return (sums.sum() - sums.cumsum() + sums / 2)[places]


def bleu(sums: np.ndarray) -> np.ndarray:
    """Return BLEU from matching 1- to 4-grams, predicted 1- to 4-grams, and the two lengths."""
    hits, totals, length, wanted = sums[..., :4], sums[..., 4:8], sums[..., 8], sums[..., 9]
    # sacrebleu's default smoothing: the k-th order with no match counts as 2^-k matches.
    smoothed = np.where(hits > 0, hits, 0.5 ** np.cumsum(hits <= 0, axis=-1))
    precision = _ratio(smoothed, totals).prod(axis=-1) ** 0.25
    brevity = np.exp(np.minimum(0, 1 - _ratio(wanted, length)))
    return precision * brevity * hits.any(axis=-1)


def chrf(sums: np.ndarray) -> np.ndarray:
    """Return chrF from matching, predicted and reference character 1- to 6-grams, with beta 2."""
    hits, predicted, actual = np.split(sums, 3, axis=-1)
    orders = ((predicted > 0) & (actual > 0)).sum(axis=-1)
    precision = _ratio(_ratio(hits, predicted).sum(axis=-1), orders)
    recall = _ratio(_ratio(hits, actual).sum(axis=-1), orders)
    return _ratio(5 * precision * recall, 4 * precision + recall)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), 0.0)
