"""Programs built on torchroi."""
