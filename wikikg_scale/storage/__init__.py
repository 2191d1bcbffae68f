"""File storage: Arrow arrays, atomic writes, checksums, locks, downloads and the cache."""
