"""Infer the role of each column of a table, such as head, relation or tail, from its name and its values."""
