"""Running graphs, timing them, and checking a device."""
