"""Joint SFP: a streaming flow that also reads the actions before each point.

A causal transformer encodes them, and the flow's network attends to that. The episode's own past
actions come with the observation, so the policy keeps nothing between calls.
"""

from collections.abc import Generator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.small.heads import sfp
from vlatune.models.small.heads.base import Context
from vlatune.models.small.network import Block, MlpShape

WIDTH, HEADS = 64, 2  # of the history
NODES_A_BATCH = 2  # times the other families' examples
RAMP = 0.3  # the share of the training over which the history's noise grows


class Policy(sfp.Policy):
    PAST_ACTIONS = 8

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(shape)
        self.token = nn.Linear(shape.action_dim, WIDTH)
        self.places = nn.Parameter(0.1 * torch.randn(self.PAST_ACTIONS + shape.horizon - 1, WIDTH))
        self.own_qkv, self.own_out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mixer = Block(WIDTH)
        self.query, self.memory = nn.Linear(shape.width, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.recalled = nn.Linear(WIDTH, shape.width)

    def examples_a_batch(self, usual: int) -> int:
        return max(usual * NODES_A_BATCH // len(self.action_units.mean), 1)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """On every node of the window at once."""
        nodes, index = (
            self.nodes(context, chunk),
            torch.arange(chunk.shape[1]).expand(len(chunk), -1),
        )
        point, share, target = self.tube(nodes[:, :-1], nodes[:, 1:], index)
        # At run time the window's nodes are the flow's own, so they carry the tube's noise. It is
        # drawn afresh: with the point's own, their difference would give the answer away.
        off = self.scatter(index) * min(progress / RAMP, 1)
        seen = torch.cat([self.history(context)[:, :-1], nodes[:, :-1] + off], dim=1)
        encoded = self._recall(context.encoded, seen, [])[:, self.PAST_ACTIONS - 1 :]
        return F.mse_loss(
            self.velocity(encoded, point, share, index) / self.stride, target / self.stride
        )

    def conditions(self, context: Context) -> Generator[Tensor, Tensor, None]:
        cache: list[Tensor] = []
        unread, encoded = self.history(context)[:, :-1], context.encoded
        while True:
            node = yield encoded
            new = torch.cat([unread, node[:, None]], dim=1)
            unread, encoded = unread[:, :0], self._recall(context.encoded, new, cache)[:, -1]

    def _recall(self, encoded: Tensor, actions: Tensor, cache: list[Tensor]) -> Tensor:
        """`encoded`, having read up to each of `actions` [B, L, A]. `cache` has earlier ones."""
        dtype, known = encoded.dtype, cache[0].shape[1] if cache else 0
        x = self.token(actions.to(dtype)) + self.places[known : known + actions.shape[1]]
        q, own = self.own_qkv(F.layer_norm(x, (WIDTH,))).split([WIDTH, 2 * WIDTH], dim=2)
        own = torch.cat([*cache[:1], own], dim=1)
        x = self.mixer(x + self.own_out(_attend(q, own)))
        memory = torch.cat([*cache[1:], self.memory(F.layer_norm(x, (WIDTH,)))], dim=1)
        cache[:] = own, memory
        return encoded[:, None] + self.recalled(_attend(self.query(encoded)[:, None] + x, memory))


def _attend(queries: Tensor, keys_and_values: Tensor) -> Tensor:
    """Causally: the queries belong to the last of the keys."""
    parts = (queries, *keys_and_values.chunk(2, dim=2))
    q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
    sees = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2).flatten(2)
