"""Writing, reading, converting and comparing dumps and tensor files."""
