"""Handle labels that the model does not know: either raise an error, or skip and report them."""

import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.errors import UserError
from wikikg_scale.graph.labels import RowNamer, Vocabulary, find_label_indices, format_row_prefix

log = logging.getLogger("wikikg_scale")

MAX_LOGGED_LABELS = 100


class UnknownLabelTracker:
    """Looks up the labels of one request. With `skip`, it counts unknown labels instead of raising UserError."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self._skipped_row_count = 0
        self._label_counts: dict[str, Counter[str]] = {}

    def find_ids(
        self, vocabulary: Vocabulary, labels: pa.Array, name_row: RowNamer | None, allow_untrained: bool = False
    ) -> np.ndarray:
        """Return int64 ids, with -1 for a skipped label.

        A label that is unseen in training counts as unknown, unless `allow_untrained` is set.
        """
        if not self.skip:
            return (vocabulary.find_ids if allow_untrained else vocabulary.find_trained_ids)(labels, name_row)
        if labels.null_count:
            row = pc.index(labels.is_null(), True).as_py()
            raise UserError(f"{format_row_prefix(name_row, row)}The {vocabulary.kind} is missing.")
        ids = find_label_indices(labels, vocabulary.labels)
        if not allow_untrained:
            ids[~vocabulary.is_trained[ids]] = -1
        if (ids < 0).any():
            unknown_labels = labels.filter(pa.array(ids < 0)).to_pylist()
            self._label_counts.setdefault(vocabulary.kind, Counter()).update(unknown_labels)
        return ids

    def mark_kept_rows(self, is_known: np.ndarray) -> np.ndarray:
        """Return bool [rows], true where all of `is_known` [columns, rows] is. The other rows count as skipped."""
        is_kept = np.logical_and.reduce(is_known)
        self._skipped_row_count += int(np.count_nonzero(~is_kept))
        return is_kept

    def log_summary(self) -> None:
        """Log the number of skipped rows, and the unknown labels in descending order of frequency."""
        if self._skipped_row_count:
            log.warning("Rows skipped because of an unknown label: %s", f"{self._skipped_row_count:,}")
        for category, counts in self._label_counts.items():
            labels = ", ".join(repr(label) for label, _ in counts.most_common(MAX_LOGGED_LABELS))
            ellipsis = ", ..." if len(counts) > MAX_LOGGED_LABELS else ""
            log.warning("  unknown %s labels (%s): %s%s", category, f"{len(counts):,}", labels, ellipsis)
