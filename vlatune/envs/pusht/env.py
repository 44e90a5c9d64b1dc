"""Push-T: push a T-shaped block onto its goal with a round agent."""

from collections.abc import Sequence

from vlatune.envs.base import Environment, EnvSpec, Episode, Step
from vlatune.spec import Array


class PushT(Environment):
    """gym-pusht's task. The state is agent x, y and block x, y, angle, in pixels and radians."""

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
        from vlatune.envs.pusht.physics import LeanPushT  # loads pygame and OpenCV

        self._world = LeanPushT()

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        state, _ = self._world.reset(seed=episode.start)
        return Step(state, images=self._render(cameras))

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        state, reward, success = self._world.advance(*action.tolist())
        return Step(state, reward, success, False, self._render(cameras))

    def _render(self, cameras: Sequence[str]) -> dict[str, Array]:
        return {"image": self._world.image()} if cameras else {}
