"""The run directory: its versioned files, its lock, and the record of what the run was trained on."""
