"""Multi-process training: process groups, table sharding, row exchange and failure handling."""
