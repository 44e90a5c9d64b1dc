"""The RoboTwin 2.0 benchmark of two-armed manipulation tasks, simulated in SAPIEN.

RoboTwin needs its own Python installation, so it runs in a subprocess. setup.py checks that
installation, env.py starts the subprocess in each worker, and bridge.py runs inside it.
"""
