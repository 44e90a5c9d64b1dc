"""The joint SFP head: a streaming flow that also reads the actions before each point on its path.

A one-layer causal transformer encodes those actions, and the flow's network attends to the result.
The episode's past actions arrive with the observation, so the policy keeps no state between calls.

A streaming flow passes through each action of the chunk in turn. A node is an action on that path,
and a segment is the line between two consecutive nodes. sfp.py has the details.
Shapes: B observations, H actions per chunk, A action dimensions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.small.heads.base import Context
from vlatune.models.small.heads.sfp import Conditioner, SfpHead
from vlatune.models.small.network import MlpShape, ResidualBlock

WIDTH = 64  # the transformer's width
ATTENTION_HEADS = 2
SEGMENTS_PER_DEFAULT_EXAMPLE = 2  # see `examples_per_batch`
NOISE_RAMP = 0.3  # the fraction of training over which the history's noise grows to its full size


@dataclass
class KvCache:
    """The keys and values of the L actions read so far, each pair joined as [B, L, 2 × WIDTH]."""

    self_attention: Tensor
    cross_attention: Tensor

    @classmethod
    def empty(cls, encoded: Tensor) -> "KvCache":
        """Return a cache of no actions, with the batch size, dtype and device of `encoded`."""
        no_entries = encoded.new_empty(len(encoded), 0, 2 * WIDTH)
        return cls(no_entries, no_entries)


class JointSfpHead(SfpHead):
    """An SFP head that conditions each segment on the episode's and the chunk's earlier actions."""

    PAST_ACTIONS = 8

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(shape)
        # These attribute names are keys in stored checkpoints, so they cannot change.
        max_length = self.PAST_ACTIONS + shape.horizon - 1
        self.token = nn.Linear(shape.action_dim, WIDTH)  # embeds an action
        self.places = nn.Parameter(0.1 * torch.randn(max_length, WIDTH))  # position embeddings
        self.own_qkv = nn.Linear(WIDTH, 3 * WIDTH)  # self-attention: queries, keys and values
        self.own_out = nn.Linear(WIDTH, WIDTH)  # self-attention: output projection
        self.mixer = ResidualBlock(WIDTH)  # the transformer's MLP
        self.query = nn.Linear(shape.width, WIDTH)  # cross-attention: the observation's query
        self.memory = nn.Linear(WIDTH, 2 * WIDTH)  # cross-attention: keys and values
        self.recalled = nn.Linear(WIDTH, shape.width)  # cross-attention: output projection

    def examples_per_batch(self, default: int) -> int:
        """Return a smaller batch size, because each example trains all H of its segments."""
        return max(default * SEGMENTS_PER_DEFAULT_EXAMPLE // self.horizon, 1)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Return the velocity's error near every segment of each chunk, in one pass."""
        nodes = self.nodes(context, chunk)
        starts = nodes[:, :-1]
        index = torch.arange(self.horizon).expand(len(chunk), -1)
        point, fraction, target = self.sample_near_segment(starts, nodes[:, 1:], index)

        # At inference the transformer reads nodes that the flow itself produced, so it is trained
        # on nodes with the flow's noise. That noise is drawn afresh: if it were the same as the
        # point's, the difference between the two would give the target away.
        offset = self.sample_offset(index) * min(progress / NOISE_RAMP, 1)
        history = torch.cat([self.past_actions(context)[:, :-1], starts + offset], dim=1)
        encoded = self._read_actions(context.encoded, history, KvCache.empty(context.encoded))
        encoded = encoded[:, self.PAST_ACTIONS - 1 :]  # one vector per segment
        return self.velocity_error(self.velocity(encoded, point, fraction, index), target)

    def make_conditioner(self, context: Context) -> Conditioner:
        """Return a `Conditioner` that feeds each node to the transformer, with a KV cache."""
        cache = KvCache.empty(context.encoded)
        # The first node takes the place of the last executed action, so that one is left out.
        unread = [self.past_actions(context)[:, :-1]]

        def condition_on(node: Tensor) -> Tensor:
            actions = torch.cat([*unread, node[:, None]], dim=1)
            unread.clear()
            return self._read_actions(context.encoded, actions, cache)[:, -1]

        return condition_on

    def _read_actions(self, encoded: Tensor, actions: Tensor, cache: KvCache) -> Tensor:
        """Run the transformer on `actions` [B, L, A], and append them to `cache`.

        Returns [B, L, width]: for each action, the encoded observation `encoded` [B, width] plus
        what it gathers by attending to that action and all earlier ones.
        """
        cached_length = cache.self_attention.shape[1]
        positions = slice(cached_length, cached_length + actions.shape[1])
        x = self.token(actions.to(encoded.dtype)) + self.places[positions]

        projected = self.own_qkv(F.layer_norm(x, (WIDTH,)))
        queries, keys_and_values = projected.split([WIDTH, 2 * WIDTH], dim=2)
        cache.self_attention = torch.cat([cache.self_attention, keys_and_values], dim=1)
        x = self.mixer(x + self.own_out(_causal_attention(queries, cache.self_attention)))

        keys_and_values = self.memory(F.layer_norm(x, (WIDTH,)))
        cache.cross_attention = torch.cat([cache.cross_attention, keys_and_values], dim=1)
        queries = self.query(encoded)[:, None] + x
        return encoded[:, None] + self.recalled(_causal_attention(queries, cache.cross_attention))


def _causal_attention(queries: Tensor, keys_and_values: Tensor) -> Tensor:
    """Attend from `queries` [B, Q, WIDTH] to `keys_and_values` [B, L, 2 × WIDTH].

    The queries belong to the last Q of the L positions, and none attends to a later position.
    """
    keys, values = keys_and_values.chunk(2, dim=2)
    query_count = queries.shape[1]
    key_count = keys.shape[1]
    attention_mask = queries.new_ones(query_count, key_count, dtype=torch.bool)
    attention_mask = attention_mask.tril(key_count - query_count)
    attended = F.scaled_dot_product_attention(
        _split_heads(queries), _split_heads(keys), _split_heads(values), attention_mask
    )
    return attended.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor) -> Tensor:
    """Reshape [B, L, WIDTH] to [B, ATTENTION_HEADS, L, WIDTH / ATTENTION_HEADS]."""
    return x.unflatten(2, (ATTENTION_HEADS, -1)).transpose(1, 2)
