"""Run a policy on a real robot arm, safely.

The main process holds the policy and talks to the operator (process.py, operator.py). A separate
control process owns the arm and the cameras (process_main.py). On every tick it passes the policy's
actions through the safety layer (safety.py), and the control loop (loop.py) sends the result to a
driver that implements `Robot` (base.py). A robot file (file.py) describes the whole setup.

driver_file.py loads a user's own driver. Everything that is specific to the Franka is in franka/.
"""
