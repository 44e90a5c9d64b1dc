"""The sweep as one would write it without vlatune: stock gym-pusht, one episode, batch 1.

Usage: python benchmarks/plain_loop.py MODEL EPISODES
"""

import itertools
import sys

import gym_pusht  # noqa: F401  registers the environment
import gymnasium
import torch

import vlatune


@torch.inference_mode()
def chunk(policy, state, N):
    context = policy.encode(vlatune.Observation(state=state[None]))
    x = torch.randn(1, *policy.spec.noise_shape)
    network = getattr(policy, "network", policy)  # where a trained policy keeps its velocity
    for step in range(N):
        x = x - network.velocity(context, x, torch.full((1,), 1 - step / N)) / N
    return policy.decode(context, x)[0].numpy()


def best_reward(env, policy, s, N, seed):
    state, best = env.reset(seed=seed)[0], 0.0
    while True:
        for action in chunk(policy, state, N)[:s]:
            state, reward, solved, cut_off, _ = env.step(action)
            best = max(best, reward)
            if solved or cut_off:
                return best


if __name__ == "__main__":
    policy, episodes = vlatune.load(sys.argv[1]), int(sys.argv[2])
    env = gymnasium.make("gym_pusht/PushT-v0")
    for s, N in itertools.product((2, 24), (2, 10)):
        rewards = [best_reward(env, policy, s, N, seed) for seed in range(episodes)]
        print(f"s={s} N={N} reward {sum(rewards) / episodes:.3f}", file=sys.stderr)
