"""The manifest of a prepared graph, `graph.json`, and the names of its other files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from wikikg_scale.errors import CorruptFileError
from wikikg_scale.graph.triples import Side
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 1
MANIFEST_FILE = "graph.json"
SPLITS = ("train", "valid", "test")

NegativesOrigin = Literal["ogb", "synthetic"]
SplitMethod = Literal["given", "random", "time", "none"]
"""The origin of valid and test: the source's own split, a random sample, the newest triples, or no holdout at all."""


class SourceLayout(NamedTuple):
    """How the first table of a graph's source was read. Commands that read another file for the graph start from it."""

    format_name: str | None  # None if it is unknown
    header: list[str] | None
    settings: dict[str, Any]  # the explicit reader settings, by field name of `PrepareConfig`


@dataclass(frozen=True)
class Manifest:
    """The content of `graph.json`, apart from its format version."""

    name: str
    checksum: str
    seed: int
    num_entities: int
    num_relations: int
    triple_counts: dict[str, int]
    negatives_origin: NegativesOrigin | None
    diagnostics: list[str]  # messages from the import
    split_method: SplitMethod
    holdout_relations: list[str] | None = None  # the labels of the relations to which valid and test are restricted
    feature_dim: int = 0  # 0 if no entity has features
    source_layout: SourceLayout | None = None  # None if the source needed no settings and had no unusual header

    def write(self, directory: Path) -> None:
        stored = {
            "version": FORMAT_VERSION,
            "name": self.name,
            "checksum": self.checksum,
            "seed": self.seed,
            "entities": self.num_entities,
            "relations": self.num_relations,
            "triples": self.triple_counts,
            "negatives": self.negatives_origin,
            "findings": self.diagnostics,
            "split_method": self.split_method,
            "held_out": self.holdout_relations,
            "feature_width": self.feature_dim,
        }
        if layout := self.source_layout:
            stored["reader"] = {"format": layout.format_name, "header": layout.header, "settings": layout.settings}
        (directory / MANIFEST_FILE).write_text(json.dumps(stored, indent=2) + "\n")

    @staticmethod
    def read(directory: Path) -> "Manifest":
        path = directory / MANIFEST_FILE
        if not os.path.isfile(path):
            raise CorruptFileError(f"{directory} is not a prepared graph: it has no {MANIFEST_FILE}.")
        try:
            stored = json.loads(path.read_bytes())
            read_format_version(stored, path, FORMAT_VERSION, "Prepare the graph again from its source.")
            del stored["version"]
            return _parse_manifest(stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptFileError(f"{path} is corrupt ({error}).") from None


def _parse_manifest(stored: dict[str, Any]) -> Manifest:
    """Consume the keys of `graph.json`. The keys with defaults are absent from manifests of early releases."""
    diagnostics = stored.pop("findings")
    reader = stored.pop("reader", None)
    manifest = Manifest(
        name=stored.pop("name"),
        checksum=stored.pop("checksum"),
        seed=stored.pop("seed"),
        num_entities=stored.pop("entities"),
        num_relations=stored.pop("relations"),
        triple_counts=stored.pop("triples"),
        negatives_origin=stored.pop("negatives"),
        diagnostics=diagnostics,
        split_method=stored.pop("split_method", _infer_split_method(diagnostics)),
        holdout_relations=stored.pop("held_out", None),
        feature_dim=stored.pop("feature_width", 0),
        source_layout=reader and SourceLayout(reader["format"], reader["header"], reader["settings"]),
    )
    if stored:
        raise ValueError(f"unknown keys {sorted(stored)}")
    return manifest


def _infer_split_method(diagnostics: list[str]) -> SplitMethod:
    """Migrate a manifest of releases up to 0.2, which recorded the split method only in a diagnostic."""
    method_by_prefix: dict[str, SplitMethod] = {
        "split at random with seed": "random",
        "split by time": "time",
        "every triple is in training": "none",
    }
    for prefix, method in method_by_prefix.items():
        if any(message.startswith(prefix) for message in diagnostics):
            return method
    return "given"


def get_negatives_filename(split: str, side: Side) -> str:
    return f"{split}_{Side(side).name.lower()}_negatives.arrow"
