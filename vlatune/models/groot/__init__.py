"""The GR00T N1.7 family, as NVIDIA and lerobot save it."""
