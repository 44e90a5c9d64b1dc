"""An independent check of executed motion: franky-sim's own FR3 and meshes, sampled densely.

This shares no code with vlatune's safety layer, which uses capsules and bounds.
"""

from importlib.metadata import distribution

import mujoco
import numpy as np
from scipy.interpolate import BSpline

ASSETS = distribution("franky-sim").locate_file("franky_sim/assets")
# The FR3's limits, in rad/s and rad/s².
# Near the end of a range, the speed cap is √(k · distance) − c.
VELOCITY = np.array([2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26])
ACCELERATION = 10.0
NEAR_STOP_K = np.array([12, 5.17, 7, 8, 34, 11, 34])
NEAR_STOP_C = np.array([0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35])
RADIANS_PER_SAMPLE = 0.002
FAR_AWAY_BALL = (9, 9, 9, 0.1)


def fr3():
    """Return franky-sim's FR3 as a MuJoCo spec, with a site between the fingertips."""
    spec = mujoco.MjSpec.from_file(str(ASSETS / "fr3.xml"))
    spec.meshdir = str(ASSETS / "meshes")
    spec.compiler.discardvisual = True
    spec.body("hand").add_site(name="tip", pos=[0, 0, 0.1034])
    return spec


class DenseCheck:
    """The arm with a floor at height 0, `boxes` given as (center, size), and a movable ball."""

    def __init__(self, boxes=()):
        spec = fr3()
        kinds = mujoco.mjtGeom
        spec.worldbody.add_geom(type=kinds.mjGEOM_PLANE, size=[1, 1, 1])
        spec.worldbody.add_body(name="ball", mocap=True).add_geom(name="ball", size=[0.3, 0, 0])
        for center, size in boxes:
            spec.worldbody.add_geom(type=kinds.mjGEOM_BOX, pos=center, size=np.divide(size, 2))
        spec.add_exclude(bodyname1="world", bodyname2="fr3_link1")
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        self.data.qpos[7:] = 0.04

    def faults(self, start, targets, rate, speed, workspace, ball=None):
        """Return the kinds of fault along the quadratic B-spline through `targets` [n, 7].

        `workspace` is its low and high corners, and `ball` is (x, y, z, radius).
        """
        model = self.model
        data = self.data
        x, y, z, radius = FAR_AWAY_BALL if ball is None else ball
        data.mocap_pos[0] = (x, y, z)
        model.geom("ball").size[0] = radius
        points = np.vstack([start, start, targets])
        curve = BSpline(np.arange(-2, len(points) + 1) / rate, points, 2)
        samples = np.ceil(np.abs(np.diff(points, axis=0)).max() / RADIANS_PER_SAMPLE).clip(10, 200)
        times = np.linspace(0, len(targets) / rate, int(samples) * len(targets) + 1)
        q = curve(times)
        velocity = curve(times, 1)
        acceleration = curve(times, 2)
        low, high = model.jnt_range[:7].T
        to_stop = np.where(velocity > 0, high - q, q - low).clip(0)
        allowed = np.minimum(np.sqrt(NEAR_STOP_K * to_stop) - NEAR_STOP_C, VELOCITY * speed)
        faults = {
            "position": ((q < low) | (q > high)).any(),
            "velocity": (np.abs(velocity) > allowed.clip(0) + 1e-4).any(),
            "acceleration": (np.abs(acceleration) > ACCELERATION * speed + 1e-3).any(),
        }
        low_corner, high_corner = workspace
        for pose in q:
            data.qpos[:7] = pose
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            if data.ncon:
                faults["collision"] = True
            tip = data.site_xpos[0]
            if (tip < low_corner).any() or (tip > high_corner).any():
                faults["workspace"] = True
        return {name for name, is_present in faults.items() if is_present}
