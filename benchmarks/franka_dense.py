"""An independent check of executed motion: franky-sim's own FR3 and meshes, sampled densely.

It shares no code with vlatune's safety layer, which uses capsules and bounds.
"""

from importlib.metadata import distribution

import mujoco
import numpy as np
from scipy.interpolate import BSpline

ASSETS = distribution("franky-sim").locate_file("franky_sim/assets")
VELOCITY, ACCELERATION = np.array([2.62] * 4 + [5.26, 4.18, 5.26]), 10.0
NEAR_STOP = np.array([[12, 5.17, 7, 8, 34, 11, 34], [0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35]])
RADIANS_A_SAMPLE = 0.002


def fr3():
    spec = mujoco.MjSpec.from_file(str(ASSETS / "fr3.xml"))
    spec.meshdir = str(ASSETS / "meshes")
    spec.compiler.discardvisual = True
    spec.body("hand").add_site(name="tip", pos=[0, 0, 0.1034])
    return spec


class DenseCheck:
    """`boxes` are (centre, size). There is a floor at 0, and one sphere that each call places."""

    def __init__(self, boxes=()):
        spec, kinds = fr3(), mujoco.mjtGeom
        spec.worldbody.add_geom(type=kinds.mjGEOM_PLANE, size=[1, 1, 1])
        spec.worldbody.add_body(name="ball", mocap=True).add_geom(name="ball", size=[0.3, 0, 0])
        for centre, size in boxes:
            spec.worldbody.add_geom(type=kinds.mjGEOM_BOX, pos=centre, size=np.divide(size, 2))
        spec.add_exclude(bodyname1="world", bodyname2="fr3_link1")
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        self.data.qpos[7:] = 0.04

    def faults(self, start, targets, rate, speed, workspace, ball=None):
        """What goes wrong along the quadratic B-spline whose control points are `targets`."""
        model, data = self.model, self.data
        data.mocap_pos[0], model.geom("ball").size[0] = (
            (ball[:3], ball[3]) if ball is not None else ([9, 9, 9], 0.1)
        )
        points = np.vstack([start, start, targets])
        curve = BSpline(np.arange(-2, len(points) + 1) / rate, points, 2)
        samples = np.ceil(np.abs(np.diff(points, axis=0)).max() / RADIANS_A_SAMPLE).clip(10, 200)
        times = np.linspace(0, len(targets) / rate, int(samples) * len(targets) + 1)
        q, velocity, acceleration = (curve(times, order) for order in range(3))
        low, high = model.jnt_range[:7].T
        to_stop = np.where(velocity > 0, high - q, q - low).clip(0)
        allowed = np.minimum(np.sqrt(NEAR_STOP[0] * to_stop) - NEAR_STOP[1], VELOCITY * speed)
        found = {
            "position": ((q < low) | (q > high)).any(),
            "velocity": (np.abs(velocity) > allowed.clip(0) + 1e-4).any(),
            "acceleration": (np.abs(acceleration) > ACCELERATION * speed + 1e-3).any(),
        }
        for pose in q:
            data.qpos[:7] = pose
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            if data.ncon:
                found["collision"] = True
            if ((tip := data.site_xpos[0]) < workspace[0]).any() or (tip > workspace[1]).any():
                found["workspace"] = True
        return {name for name, is_found in found.items() if is_found}
