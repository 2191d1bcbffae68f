"""Directory and archive layouts, in which file names determine roles: split files, OGB's layout and OpenKE's."""
