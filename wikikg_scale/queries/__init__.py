"""Parse a user's queries, candidate lists and prediction options."""
