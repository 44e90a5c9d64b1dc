"""lerobot's Diffusion Policy family."""
