"""franka-reach, a small simulated task that exercises the Franka's safety layer."""
