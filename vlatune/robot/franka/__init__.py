"""The Franka FR3 and Panda: their driver, robot file, joint limits and collision checks."""
