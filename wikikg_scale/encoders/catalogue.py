"""The registry of entity encoders."""

from wikikg_scale.encoders.attention.encoder import AttentionEncoder
from wikikg_scale.encoders.encoder import Encoder
from wikikg_scale.encoders.table import TableEncoder
from wikikg_scale.errors import get_registry_entry

ENCODERS: dict[str, type[Encoder]] = {
    "table": TableEncoder,
    "attention": AttentionEncoder,
}
"""The encoders, by their value of `model.encoder`. A user's program or plugin may add entries."""


def find_encoder(name: str) -> type[Encoder]:
    return get_registry_entry("model.encoder", name, ENCODERS)
