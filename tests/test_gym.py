"""Gymnasium environments, through the adapter and by hand."""

import gymnasium
import numpy as np
import pytest
from helpers import LINE, own, run_grid, stored_episodes
from own_env import GymPushT

import vlatune


def test_a_swept_episode_is_the_one_that_gymnasium_gives():
    result = run_grid(model=own("Swinging"), env=LINE.replace(":Line", ":Car"), episodes=2)
    assert max(cell.success for cell in result.cells) == 1
    for _, _, index, success, _, _, _, actions, rewards in stored_episodes(result.run):
        env = gymnasium.make("MountainCarContinuous-v0")
        env.reset(seed=index)
        steps = [env.step(action[None]) for action in np.frombuffer(actions, "<f4")]
        assert [step[1] for step in steps] == np.frombuffer(rewards).tolist()
        assert steps[-1][2] == success


def test_a_dictionary_gives_the_state_and_the_cameras():
    ours = GymPushT()
    theirs = ours.make("default")
    ours.reset(vlatune.Episode("default", 3, 0), ())
    theirs.reset(seed=3)
    action = np.float32([200, 300])
    step, (observation, reward, *_) = ours.step(action, ["pixels"]), theirs.step(action)
    assert np.array_equal(step.images["pixels"], observation["pixels"])
    assert (step.state.tolist(), step.reward) == (observation["agent_pos"].tolist(), reward)


def test_an_environment_that_never_says_what_success_is_gets_no_rate_of_zero():
    with pytest.raises(vlatune.InputError, match="Define `succeeded"):
        run_grid(model=own("Swinging"), env=LINE.replace(":Line", ":Unjudged"))


def test_a_camera_never_gets_the_rendered_picture_in_place_of_a_misnamed_one():
    class Table(vlatune.GymEnvironment):
        spec = vlatune.EnvSpec(1, 1, 5, cameras=("agentview", "wrist"))

        def make(self, task):
            raise NotImplementedError

    frame = np.zeros((8, 8, 3), np.uint8)
    flat = {"agentview_image": frame, "robot0_eye_in_hand_image": frame}
    with pytest.raises(vlatune.InputError, match="no image for the camera 'wrist'"):
        Table().image(flat, "wrist")
    channels_first = frame.transpose(2, 0, 1)
    assert Table().image({"pixels": {"wrist": channels_first}}, "wrist") is channels_first


def test_an_instruction_may_be_an_attribute():
    class Pendulum(vlatune.GymEnvironment):
        spec = vlatune.EnvSpec(state_dim=3, action_dim=1, max_steps=5)
        instruction = "swing it up"

        def make(self, task):
            return gymnasium.make("Pendulum-v1")

    assert Pendulum().reset(vlatune.Episode("default", 0, 0), ()).prompt == "swing it up"
