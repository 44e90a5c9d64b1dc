"""Runs any other lerobot checkpoint on lerobot's own policy class and processors."""
