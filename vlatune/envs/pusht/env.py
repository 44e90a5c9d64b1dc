"""The Push-T environment, in which a round agent pushes a T-shaped block onto a goal."""

from collections.abc import Sequence

from vlatune.arrays import Array
from vlatune.envs.base import Environment, EnvSpec, Episode, Step


class PushT(Environment):
    """gym-pusht's task, as a vlatune environment.

    The state is the agent's x and y, then the block's x, y and angle, in pixels and radians. The
    reward grows from 0 to 1 with the fraction of the goal that the block covers.
    """

    spec = EnvSpec(
        state_dim=5,
        action_dim=2,
        max_steps=300,
        cameras=("image",),
        shorter_states=(2,),  # lerobot's Push-T policies see the block only through the camera
        tasks=("pusht",),
        episodes=100,
        action_meaning="target position of the agent, in pixels",
        rate_hz=10.0,
        action_kind="position",
        packages=("gym-pusht", "pymunk", "shapely"),
        lanes=256,
        timeout_s=15.0,
    )

    def __init__(self) -> None:
        # Imported here because it loads pygame and OpenCV, which reading `spec` does not need.
        from vlatune.envs.pusht.physics import FastPushT

        self._simulator = FastPushT()

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        """Place the agent and the block as gym-pusht does for the episode's seed."""
        state, _ = self._simulator.reset(seed=episode.start)
        return Step(state, images=self._render(cameras))

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        """Move the agent for one control step toward the target `action` (x, y), in pixels."""
        target_x, target_y = action.tolist()
        state, reward, success = self._simulator.advance(target_x, target_y)
        return Step(state, reward, success, images=self._render(cameras))

    def _render(self, cameras: Sequence[str]) -> dict[str, Array]:
        """Render Push-T's only camera, if it is asked for."""
        return {"image": self._simulator.image()} if cameras else {}
