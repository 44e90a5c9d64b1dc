"""The server's `Engine`, with no sockets, and a policy that computes only when it is allowed to."""

import asyncio
import contextlib
import dataclasses
import threading

import numpy as np
import pytest
import torch
from own_policies import Gaussian

import vlatune
from vlatune.control.requests import InferenceRequest
from vlatune.flow.solvers import SolverConfig
from vlatune.serve.engine import BusyError, Engine
from vlatune.serve.metrics import Metrics

pytestmark = pytest.mark.unit

BATCH_SIZE = 4  # the default for a large policy on a CPU
PATIENCE_S = 120  # only a hang takes this long


class GatedEcho(Gaussian):
    """Each action is the observation's state. A negative state makes the whole batch fail."""

    spec = dataclasses.replace(Gaussian.spec, large=True)

    def __init__(self):
        self.batches = []
        self.is_computing = threading.Event()
        self.may_finish = threading.Event()

    def encode(self, obs):
        self.batches.append(obs.state[:, 0].tolist())
        self.is_computing.set()
        assert self.may_finish.wait(PATIENCE_S)
        if (obs.state < 0).any():
            raise KeyError("negative")
        return torch.tensor(obs.state)[:, None]

    def decode(self, state, x):
        return 0 * x + state


@pytest.fixture
def policy():
    return GatedEcho()


@pytest.fixture
def engine(policy):
    with contextlib.closing(Engine(policy, Metrics())) as engine:
        yield engine
        policy.may_finish.set()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


async def ask(engine, states, N=1):
    """Return the first action of the chunk for each state."""
    obs = vlatune.Observation(np.float32(states)[:, None])
    noise = np.zeros((len(states), 1, 4, 1), np.float32)
    chunks = await engine.sample(InferenceRequest(SolverConfig(N, "euler"), obs, noise))
    return chunks.actions[:, 0, 0, 0].tolist()


async def queue_behind_a_call(engine, policy, requests):
    """Keep the policy busy with the state 0, queue `requests`, and return a task for each."""
    first = asyncio.create_task(ask(engine, [0]))
    assert await asyncio.to_thread(policy.is_computing.wait, PATIENCE_S)
    tasks = [asyncio.create_task(request) for request in requests]
    await asyncio.sleep(0)  # each task runs until it has queued
    return [first, *tasks]


def test_waiting_requests_share_full_batches_in_order_whatever_their_N(engine, policy):
    async def scenario():
        requests = [ask(engine, [state], N=state) for state in range(1, 7)]
        tasks = await queue_behind_a_call(engine, policy, requests)
        policy.may_finish.set()
        return await asyncio.gather(*tasks)

    assert run(scenario()) == [[state] for state in range(7)]
    assert policy.batches == [[0], [1, 2, 3, 4], [5, 6]]


def test_a_request_larger_than_a_batch_is_split_and_joined_in_order(engine, policy):
    policy.may_finish.set()
    assert run(ask(engine, range(10))) == list(range(10))
    assert [len(batch) for batch in policy.batches] == [BATCH_SIZE, BATCH_SIZE, 2]


def test_a_request_that_fails_costs_only_its_sender(engine, policy):
    async def scenario():
        requests = [ask(engine, [state]) for state in (1, -1, 2)]
        tasks = await queue_behind_a_call(engine, policy, requests)
        policy.may_finish.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    _, before, failure, after = run(scenario())
    assert (before, after) == ([1], [2])
    assert isinstance(failure, KeyError)
    assert policy.batches[1] == [1, -1, 2]


def test_a_client_that_leaves_does_not_disturb_its_batch(engine, policy):
    async def scenario():
        requests = [ask(engine, [1]), ask(engine, [2])]
        _, leaving, staying = await queue_behind_a_call(engine, policy, requests)
        leaving.cancel()
        policy.may_finish.set()
        return await staying

    assert run(scenario()) == [2]


def test_a_full_queue_refuses_requests_until_it_has_room(engine, policy):
    async def scenario():
        requests = [ask(engine, [1]) for _ in range(256)]
        tasks = await queue_behind_a_call(engine, policy, requests)
        with pytest.raises(BusyError):
            await ask(engine, [2])
        policy.may_finish.set()
        await asyncio.gather(*tasks)
        return await ask(engine, [3])

    assert run(scenario()) == [3]
    assert sum(map(len, policy.batches)) == 1 + 256 + 1
