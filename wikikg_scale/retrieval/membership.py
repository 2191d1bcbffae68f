"""Row-wise set membership, for comparing the candidate lists of queries."""

import numpy as np


def isin_rowwise(ids: np.ndarray, other_ids: np.ndarray) -> np.ndarray:
    """Return bool [n, a]: whether each of `ids` [n, a] occurs in the same row of `other_ids` [n, b]."""
    row_offsets = np.arange(len(ids))[:, None] << 32
    return np.isin(row_offsets + ids, row_offsets + other_ids)
