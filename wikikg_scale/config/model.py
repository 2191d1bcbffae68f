"""Look up the properties of a model's components from a config."""

from typing import Any

from wikikg_scale.config.schema import Config, ResolvedConfig
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.scores.catalogue import find_score
from wikikg_scale.scores.layout import RelationLayout


def get_encoder_config(config: Config) -> Any:
    """Return the config section of the selected encoder, or None if it has none."""
    section = find_encoder(config.model.encoder).section
    return section and getattr(config, section)


def count_table_rows(config: Config, graph: Graph) -> int:
    return find_encoder(config.model.encoder).table_rows(graph, get_encoder_config(config))


def build_relation_layout(config: ResolvedConfig) -> RelationLayout:
    return RelationLayout(find_score(config.model.score), config.model.width, config.model.inverse)
