"""The pi0 and pi0.5 family, as lerobot and openpi save it."""
