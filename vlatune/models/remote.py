"""A server as a policy: vlatune's own, with every knob, or any openpi or GR00T server."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from vlatune.addresses import without_secrets
from vlatune.backends.base import PLACEHOLDER_PROMPT, Backend, Chunks
from vlatune.backends.placement import pick_dtype
from vlatune.control.knobs import MAX_K
from vlatune.control.requests import InferenceRequest
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError
from vlatune.flow.guidance import RtcTarget
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import Array, ModalityGroups, Observation, PolicySpec
from vlatune.wire import codecs, groot, openpi
from vlatune.wire.connections import SECONDS_TO_CONNECT, Websocket, ZeroMq
from vlatune.wire.fields import MAX_ROWS

SECONDS_A_CALL = 600  # a server may compile at its first request
OUT_OF_REACH = "only a vlatune server without a profile lets its client set that"


class ObservationShape(NamedTuple):
    """What the environment will send to a server that does not describe itself."""

    cameras: tuple[str, ...]
    state_dim: int


def connect(address: str, example: ObservationShape | None) -> Backend:
    try:
        if not (address := address.strip()).lower().startswith("tcp://"):
            link = Websocket(address)
            if (
                openpi.EXTENSION_KEY in link.metadata
                and not link.metadata[openpi.EXTENSION_KEY]["is_pinned"]
            ):
                return VlatuneServer(link)
            return _openpi_server(link, _required(example, link))
        zero = ZeroMq(address)
        greeting = zero.ask("ping", None, SECONDS_TO_CONNECT)
        if port := greeting.get("vlatune_port"):  # its websocket has the knobs
            zero.close()
            return connect(f"ws://{urlsplit(address).netloc.rpartition(':')[0]}:{port}", example)
        return _groot_server(zero, _required(example, zero))
    except RunError as error:
        raise InputError(str(error)) from None
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(
            f"{without_secrets(address)} does not answer as a policy server does: {error!r}"
        ) from error


def address_hash(address: str) -> str:
    """It stands in for the hash of a checkpoint that cannot be seen."""
    return hashlib.sha256(address.strip().encode()).hexdigest()


def _needs_instruction(about: Mapping[str, Any]) -> bool:
    """Whether a vlatune server's policy reads language, with no --prompt to fall back on."""
    return bool(about["spec"].get("reads_language")) and not about.get("prompt")


def _hardware_behind(address: str, about: Mapping[str, Any]) -> str:
    """The way to the server is part of its latency."""
    return f"{about.get('hardware') or 'a server'} at {urlsplit(address).hostname}"


class VlatuneServer(Backend):
    def __init__(self, link: Websocket) -> None:
        self._link, self._about = link, link.metadata[openpi.EXTENSION_KEY]
        self.spec = dataclasses.replace(
            openpi.read_spec(self._about["spec"]), reads_language=_needs_instruction(self._about)
        )
        self.dtype, self.batch = pick_dtype(self._about["dtype"]), self._about["batch"]
        self.is_batch_invariant_server = self._about["is_exact"]
        self.origins = dict.fromkeys("HsN", "the server")

    def draw_chunks(
        self,
        obs: Observation,
        solver_configs: Sequence[SolverConfig],
        noise: Array,
        rtc_target: RtcTarget | None = None,
    ) -> Chunks:
        shape = (*noise.shape[:2], self.spec.horizon, self.spec.action_dim)
        chunks = Chunks(np.empty(shape, np.float32), np.empty(shape, np.float32))
        row_bytes = (
            sum(values[0].nbytes for values in obs.arrays().values()) + noise[0, :MAX_K].nbytes
        )
        most = min(max(codecs.MAX_MESSAGE_BYTES // 2 // row_bytes, 1), MAX_ROWS)
        for solver_config, first in itertools.product(
            dict.fromkeys(solver_configs), range(0, shape[1], MAX_K)
        ):
            alike, draws = (
                np.flatnonzero([one == solver_config for one in solver_configs]),
                slice(first, first + MAX_K),
            )
            for rows in np.array_split(alike, -(-len(alike) // most)):
                request = InferenceRequest(solver_config, obs, noise[:, draws], rtc_target).take(
                    rows
                )
                packed = codecs.pack(openpi.write_request(request, wants_normalised=True))
                reply = self._link.ask(packed, SECONDS_A_CALL)
                for name, out in chunks._asdict().items():
                    out[rows, draws] = reply[name]
        return chunks

    def device_kind(self) -> str:
        return f"{self._about['device']} behind a server"

    def hardware_name(self) -> str:
        return _hardware_behind(self._link.address, self._about)

    def checkpoint_hash(self) -> str:
        return self._about["checkpoint"]

    def checkpoint_facts(self) -> dict[str, str]:
        return {"kind": f"a vlatune server, on {self._about['device']}"}


class BlackBoxServer(Backend):
    """Its noise, solver and units are its own, so only s and the scheduling can be swept."""

    is_black_box, batch = True, 1

    def __init__(
        self,
        kind: str,
        address: str,
        ask: Callable[[Observation], Array],
        example: ObservationShape,
        about: Mapping[str, Any] | None = None,
        reads_language: bool = False,
    ) -> None:
        """`about` is the metadata of a vlatune server that runs a profile."""
        self._kind, self._address, self._ask = kind, address, ask
        self._about = about
        self.stated_hash: str = about["checkpoint"] if about else address_hash(address)
        # A server of vlatune's may know only certain instructions. Another's may insist on one.
        prompt = PLACEHOLDER_PROMPT if reads_language or not about else ""
        blank = dict.fromkeys(example.cameras, np.zeros((1, 224, 224, 3), np.uint8))
        H, A = self._chunk(Observation(np.zeros((1, example.state_dim)), blank, [prompt])).shape
        fixed = dict.fromkeys(("N", "solver", "noise", "rtc"), OUT_OF_REACH)
        self.spec = PolicySpec(
            H,
            A,
            min(H, 5),
            1,
            example.cameras,
            large=True,
            fixed=fixed,
            reads_language=reads_language,
        )
        self.origins = {"H": "the server's answer", "s": "openpi's LIBERO client"}

    def draw_chunks(
        self,
        obs: Observation,
        solver_configs: Sequence[SolverConfig],
        noise: Array,
        rtc_target: RtcTarget | None = None,
    ) -> Chunks:
        rows = np.arange(len(obs)).repeat(noise.shape[1])
        actions = [self._chunk(obs.take(row[None])) for row in rows]
        shape = (self.spec.horizon, self.spec.action_dim)
        if any(chunk.shape != shape for chunk in actions):
            raise RunError(f"The server at {self._address} changed the shape of its chunks.")
        stacked = np.reshape(actions, (*noise.shape[:2], *shape))
        return Chunks(stacked, stacked)

    def evaluations(self, solver_config: SolverConfig) -> None:
        return None

    def hardware_name(self) -> str:
        return _hardware_behind(self._address, self._about or {})

    def checkpoint_hash(self) -> str:
        return self.stated_hash

    def served(self) -> Mapping[str, Any]:
        if not self._about:
            return {}
        facts = {key: self._about.get(key) for key in ("checkpoint", "dtype", "prompt")}
        setting = Setting.from_stored(self._about["setting"])
        knobs = {knob: getattr(setting, knob) for knob in ("N", "solver", "noise", "K")}
        if setting.K > 1:  # it then chooses among candidates by their first s actions
            knobs |= {"s": setting.s, "select": setting.select}
        return facts | knobs

    def checkpoint_facts(self) -> dict[str, str]:
        if self._about:
            return {"kind": f"a vlatune server with a profile, on {self._about['device']}"}
        return {"kind": f"{self._kind} server, whose checkpoint cannot be seen"}

    def _chunk(self, obs: Observation) -> Array:
        chunk = np.asarray(self._ask(obs), np.float32)
        if chunk.ndim != 2:
            raise RunError(f"The server at {self._address} must answer with a chunk, [H, A].")
        return chunk


def _openpi_server(link: Websocket, example: ObservationShape) -> Backend:
    about = link.metadata.get(openpi.EXTENSION_KEY)
    reads_language = _needs_instruction(about) if about else False  # openpi may have a default
    extras = {openpi.WHOLE_CHUNK: True} if about else {}

    def ask(obs: Observation) -> Array:
        request = openpi.write_stock(obs, 0) | extras
        return link.ask(codecs.pack(request), SECONDS_A_CALL)["actions"]

    return BlackBoxServer("an openpi", link.address, ask, example, about, reads_language)


def _groot_server(link: ZeroMq, example: ObservationShape) -> Backend:
    stated = link.ask("get_modality_config", None, SECONDS_TO_CONNECT)
    config = {kind: _plain(entry["as_json"]) for kind, entry in stated.items()}
    state, action = (config[kind]["modality_keys"] for kind in ("state", "action"))
    if state == list(groot.LIBERO.state) and example.state_dim == 8:
        groups = groot.LIBERO
    elif len(state) == 1:
        groups = ModalityGroups({state[0]: example.state_dim}, dict.fromkeys(action, 0))
    else:
        raise InputError(
            f"{link.address} takes its state as {', '.join(state)}, and does not say their sizes. "
            "Serve that checkpoint with `vlatune serve`, or name it as --model."
        )
    example = example._replace(cameras=tuple(config["video"]["modality_keys"]))
    refusals = []
    # Nothing that it states shows its array codec, or whether its simulation wrapper is on.
    for codec, is_flat in itertools.product((codecs.msgpack_numpy, codecs.npy), (False, True)):

        def ask(obs: Observation, codec: codecs.Codec = codec, is_flat: bool = is_flat) -> Array:
            data = {"observation": groot.write_observation(obs, groups, config, is_flat)}
            actions, _ = link.ask("get_action", data, SECONDS_A_CALL, codec)
            return groot.read_actions(actions, groups, is_flat)[0]

        try:
            return BlackBoxServer("a GR00T", link.address, ask, example, reads_language=True)
        except RunError as error:
            refusals.append(error)
    raise refusals[0]


def _plain(config: Any) -> Mapping[str, Any]:
    return json.loads(config) if isinstance(config, str | bytes) else config


def _required(example: ObservationShape | None, link: Websocket | ZeroMq) -> ObservationShape:
    if example is None:
        link.close()
        raise InputError(
            f"{link.address} does not say what it takes. Name the --env that it is for."
        )
    return example
