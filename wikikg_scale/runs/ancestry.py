"""The origin of a run's weights: the earlier runs that they descend from, and any data from outside the graph."""

from dataclasses import dataclass
from typing import Any

from wikikg_scale.graph.manifest import Manifest
from wikikg_scale.runs.directory import RunDirectory, get_identity_settings
from wikikg_scale.storage.checksums import compute_json_checksum, read_json, write_json
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 1
ADDED_TRIPLES_DIAGNOSTIC = "new triples: "
"""The start of the diagnostic that marks a graph as extended by `update`."""


@dataclass(frozen=True)
class Ancestry:
    """What a set of weights descends from, through any chain of runs and exports.

    Attributes:
        ids: A checksum for each run, or the path of a source of initial weights that has none.
        outside_data: A description of each input other than the source graph's training triples.
        unrecorded_exports: The paths of exports whose training triples are unknown.
    """

    ids: frozenset[str] = frozenset()
    outside_data: frozenset[str] = frozenset()
    unrecorded_exports: frozenset[str] = frozenset()

    def __or__(self, other: "Ancestry") -> "Ancestry":
        return Ancestry(
            self.ids | other.ids,
            self.outside_data | other.outside_data,
            self.unrecorded_exports | other.unrecorded_exports,
        )

    def to_json(self) -> dict[str, list[str]]:
        return {
            "ids": sorted(self.ids),
            "outside_data": sorted(self.outside_data),
            "unrecorded_exports": sorted(self.unrecorded_exports),
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Ancestry":
        return Ancestry(*(frozenset(stored[key]) for key in ("ids", "outside_data", "unrecorded_exports")))


def is_updated_graph(manifest: Manifest) -> bool:
    return any(line.startswith(ADDED_TRIPLES_DIAGNOSTIC) for line in manifest.diagnostics)


def write_inherited_ancestry(ancestry: Ancestry, run: RunDirectory) -> None:
    """Write `ancestry.json`: the ancestry of the initial weights of `run`."""
    write_json(run.ancestry_path, {"version": FORMAT_VERSION, **ancestry.to_json()})


def load_ancestry(run: RunDirectory) -> Ancestry:
    """Return the ancestry of the weights of `run`, which includes `run` itself."""
    config = run.read_config()
    manifest = Manifest.read(run.graph_directory)
    is_used = {
        "entity features (prepare.features)": manifest.feature_dim and config.model.encoder.lower() != "table",
        "initial vectors (init_vectors)": config.init_vectors,
        "triples added by `update`": is_updated_graph(manifest),
    }
    run_id = compute_json_checksum({"graph": manifest.checksum, **get_identity_settings(config)})
    ancestry = Ancestry(frozenset([run_id]), frozenset(name for name in is_used if is_used[name]))
    if not run.ancestry_path.exists():  # no warm start, a plain file of vectors, or a run of release 0.3 or earlier
        return ancestry | Ancestry(frozenset(filter(None, [config.init_from, config.init_vectors])))
    stored = read_json(run.ancestry_path)
    read_format_version(stored, run.ancestry_path, FORMAT_VERSION)
    return ancestry | Ancestry.from_json(stored)
