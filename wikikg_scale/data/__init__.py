"""Import a data source (files, tables in memory, a benchmark or a generator) as a prepared graph."""
