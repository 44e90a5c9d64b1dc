"""The family of small MLP policies that `vlatune train` writes."""
