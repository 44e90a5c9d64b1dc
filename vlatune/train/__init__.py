"""Training a small policy on demonstrations, which is what `vlatune train` does."""
