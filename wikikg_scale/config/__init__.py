"""The settings of a run: schema, parsing and defaults."""
