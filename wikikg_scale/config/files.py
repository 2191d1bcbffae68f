"""Read a YAML config file. Every error names the file."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from wikikg_scale.errors import UsageError


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the nested mapping in the file. Its keys and values are not checked against the schema."""
    try:
        text = path.expanduser().read_text("utf-8")
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} contains no settings. Add lines such as `seed: 1`, or omit --config.")
        _reject_duplicate_keys(root, path)
        return get_loader("json_or_yaml")(text)  # unlike yaml.safe_load, it reads 1e-3 as a float
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _reject_duplicate_keys(root: yaml.MappingNode, path: Path) -> None:
    """A YAML loader would silently keep the last value of a duplicate key."""
    seen_names = set()
    for section, value in root.value:
        keys = [(f"{section.value}", section)]
        if isinstance(value, yaml.MappingNode):
            keys += [(f"{section.value}.{key.value}", key) for key, _ in value.value]
        for name, key in keys:
            if name in seen_names:
                raise UsageError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice. Remove one of them.")
            seen_names.add(name)
