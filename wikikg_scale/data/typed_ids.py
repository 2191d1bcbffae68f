"""Distinguish entities whose ids are local to their type, such as protein 1 and drug 1."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.label_encoding import EncodedColumn, concat_encoded, encode_columns
from wikikg_scale.errors import require
from wikikg_scale.graph.labels import find_label_indices

MAX_MULTI_TYPE_FRACTION = 0.2
"""If at most this fraction of the labels have several types, and they are not all numeric, each is one entity."""


def prefix_labels_with_type(types: pa.Array, labels: pa.Array) -> pa.Array:
    """Join each type and label with a slash, as in `protein/1`."""
    return pc.binary_join_element_wise(types, labels, pa.scalar("/", pa.large_string()))


def apply_entity_types(
    entities: EncodedColumn,
    columns: dict[str, EncodedColumn],
    config: PrepareConfig,
    known_entities: pa.Array | None,
    diagnostics: list[str],
) -> EncodedColumn:
    """Prefix the entity labels with their types, if the labels alone are ambiguous.

    Args:
        entities: The encoded heads, followed by the tails.
        columns: The encoded column of each role, which may include `head_type` and `tail_type`.
        known_entities: The entity labels of an existing graph that the triples will be added to. The result uses
            the same convention as these.
        diagnostics: Receives a line if labels are prefixed, or if some have several types.
    """
    if not {"head_type", "tail_type"} <= set(columns):
        require(not config.typed_ids, "prepare.typed_ids=true needs type columns, such as head_type and tail_type.")
        return entities
    if config.typed_ids is False:
        return entities
    types = concat_encoded(columns["head_type"], columns["tail_type"])
    require(
        len(types.ids) == len(entities.ids),
        "Only some of the files have entity type columns. Add them to all files, or pass --prepare.typed_ids false.",
    )
    pair_keys, ids = encode_columns(pa.array(entities.ids.astype(np.int64) * len(types.labels) + types.ids))
    label_ids, type_ids = np.divmod(pair_keys.to_numpy(), len(types.labels))
    typed = EncodedColumn(prefix_labels_with_type(types.labels.take(type_ids), entities.labels.take(label_ids)), ids)
    if known_entities is not None and not config.typed_ids:
        return typed if (find_label_indices(typed.labels, known_entities) >= 0).any() else entities
    ambiguous = entities.labels.filter(pa.array(np.bincount(label_ids) > 1))
    if config.typed_ids or (len(ambiguous) and pc.all(pc.ascii_is_decimal(ambiguous)).as_py()):
        diagnostics.append(f"ids are local to their type, so labels are prefixed, as in {typed.labels[0].as_py()!r}")
        return typed
    if len(ambiguous):
        description = f"labels with several types, such as {ambiguous[0].as_py()!r}: {len(ambiguous):,}"
        require(
            len(ambiguous) <= MAX_MULTI_TYPE_FRACTION * len(entities.labels),
            f"The graph has {description}. Pass --prepare.typed_ids true if each type has its own entities, or "
            "--prepare.typed_ids false if a label is one entity regardless of its type.",
        )
        diagnostics.append(f"{description}; each is one entity, unless --prepare.typed_ids is true")
    return entities
