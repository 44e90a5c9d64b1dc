"""The Push-T benchmark, a 2D pushing task, simulated by gym-pusht."""
