"""Many jobs onto device slots. The parent process needs no torch."""
