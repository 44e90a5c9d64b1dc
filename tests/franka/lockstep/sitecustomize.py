"""Keeps the machine's load out of the tests that drive franky-sim. Python runs it at start-up.

The simulator waits for the control loop, the loop waits for each chunk, and the watchdogs that go
by this machine's clock are patient. test_franka_driver.py tests them on a fake clock.
"""

import mmap
import sys
import time
from pathlib import Path

LEAD = 0.4  # of a tick, that the simulator may run past the loop's last look at it
CRAWL_S = 0.05  # a step, after that; libfranka gives up on a simulator that stands still
PATIENCE_TICKS = 150
PATIENCE_S = 60


def shared_count():
    """Two bytes: a count of the loop's looks at the arm, or 0 outside it; and the lead in ms."""
    with Path("lockstep").open("a+b") as file:
        file.truncate(2)
        return mmap.mmap(file.fileno(), 2)


def patch_control_process():
    from vlatune.control.realtime import RealTimeScheduler
    from vlatune.robot import cameras, loop
    from vlatune.robot.franka import arm, gripper

    count = shared_count()
    watch = loop.ControlLoop._read_and_check
    settle = arm.FrankaArm.wait_until_still

    def counted_watch(self):
        count[1] = round(LEAD * self._dt * 1000)
        count[0] = count[0] % 255 + 1
        return watch(self)

    def free_settle(self):
        count[0] = 0
        settle(self)

    loop.ControlLoop._read_and_check = counted_watch
    arm.FrankaArm.wait_until_still = free_settle
    loop.MAX_SILENT_TICKS = PATIENCE_TICKS
    loop.STALE_IMAGE_TICKS = PATIENCE_TICKS
    cameras.OPEN_TIMEOUT_S = PATIENCE_S
    gripper.STALE_S = PATIENCE_S
    arm.MAX_SILENT_S = PATIENCE_S
    RealTimeScheduler.timeout_s = property(lambda self: PATIENCE_S, lambda self, seconds: None)
    RealTimeScheduler._period_s = RealTimeScheduler.timeout_s


def patch_main_process():
    from vlatune.backends import latency
    from vlatune.robot import process

    latency.require_delay = lambda *arguments, **keywords: None  # no policy is too slow
    process.EXIT_TIMEOUT_S = PATIENCE_S


def patch_simulator():
    from franky_sim import SimulationServer

    count = shared_count()
    run_once = SimulationServer.run_once
    seen = steps = 0

    def run_in_step(self, realtime):
        nonlocal seen, steps
        give_up = time.monotonic() + CRAWL_S
        while seen and count[0] == seen and steps >= count[1] and time.monotonic() < give_up:
            time.sleep(0.001)
        steps = steps + 1 if count[0] == seen else 0
        seen = count[0]
        run_once(self, realtime)

    SimulationServer.run_once = run_in_step


if "vlatune.robot.process_main" in sys.orig_argv:
    patch_control_process()
elif "vlatune" in sys.orig_argv:
    patch_main_process()
elif any("franky_sim.run_server" in word for word in sys.orig_argv):
    patch_simulator()
