"""What the server does with a request, whichever protocol it came by."""

import contextlib
import hmac
import logging
import time
from collections.abc import Awaitable, Iterator
from typing import Any

import numpy as np

from vlatune.backends.base import Chunks
from vlatune.backends.batching import batch_size, is_batch_invariant
from vlatune.backends.placement import dtype_name
from vlatune.control.candidates import built_in_score, rank_candidates
from vlatune.control.requests import InferenceRequest
from vlatune.errors import (
    InputError,
    RunError,
    describe_error,
    print_traceback_if_asked,
    unknown_name_error,
)
from vlatune.serve.deployment import Deployment
from vlatune.serve.engine import BusyError, Engine
from vlatune.serve.metrics import Metrics
from vlatune.serve.options import ServeOptions
from vlatune.serve.recorder import Recorder
from vlatune.spec import Array, Observation
from vlatune.wire import openpi
from vlatune.wire.fields import RequestParser

SECONDS_BETWEEN_REPEATS = {"stock": 60.0, "refusal": 1.0}  # of a kind of line in the log
NO_INSTRUCTION = "the request has none. Send it as `prompt`, or start the server with --prompt."

log = logging.getLogger("vlatune")


class RefusedError(Exception):
    """Its text is fit to send to a client."""


class Service:
    def __init__(
        self,
        deployment: Deployment,
        options: ServeOptions,
        latency_ms: float | None,
        recorder: Recorder | None,
    ) -> None:
        policy, setting = deployment.policy, deployment.setting
        for camera in deployment.cameras:
            if camera not in policy.spec.cameras:
                raise unknown_name_error("camera of the policy", camera, policy.spec.cameras)
        self._deployment, self._options, self._recorder = deployment, options, recorder
        self.reader = RequestParser(
            policy.spec, deployment.cameras, deployment.prompt, deployment.own_names
        )
        self.metrics = Metrics()
        self.engine = Engine(policy, self.metrics)
        self.s, self.latency_s = setting.s, (latency_ms or 0) / 1000
        self.in_flight = 0
        self.is_stopping = False
        self._beyond_stock = deployment.beyond_stock_clients()
        self._generator = np.random.default_rng()
        self._logged: dict[str, float] = {}
        self.metadata: dict[str, Any] = {
            "s": setting.s,
            "action_horizon": setting.s if options.cuts else policy.spec.horizon,
            openpi.EXTENSION_KEY: {
                "version": openpi.VERSION,
                "spec": openpi.write_spec(policy.spec)
                | {"fixed": dict(policy.unsupported_knobs())},
                "setting": setting.stored(),
                "is_pinned": deployment.is_pinned,
                "checkpoint": deployment.checkpoint,
                "prompt": deployment.prompt,
                "device": policy.device_kind(),
                "hardware": policy.hardware_name(),
                "dtype": dtype_name(policy.dtype),
                "batch": batch_size(policy),
                "is_exact": is_batch_invariant(policy),
                "latency_ms": latency_ms,
            },
        }

    def admits(self, key: Any) -> bool:
        wanted = self._options.api_key
        given = key.encode(errors="replace") if isinstance(key, str) else b""
        return not wanted or hmac.compare_digest(given, wanted.encode())

    async def attempt(self, protocol: str, reply: Awaitable[bytes]) -> bytes:
        """`reply`, counted. Whatever it raises becomes a `RefusedError` that gives nothing away."""
        started, outcome = time.perf_counter(), "ok"
        try:
            return await reply
        except BusyError:
            outcome, told = "busy", "The server's queue is full. Try again."
        except (InputError, RunError) as error:
            outcome, told = "refused", str(error)
            self._log("refusal", f"Refused a request: {told!a:.300}")
        except Exception as error:
            outcome, told = "failed", "The request could not be served. The server's log says why."
            print_traceback_if_asked(error)
            self._log("refusal", f"A request failed with {describe_error(error)!a:.500}")
        finally:
            self.metrics.note_request(protocol, outcome, time.perf_counter() - started)
        raise RefusedError(told)

    async def sample(self, request: InferenceRequest) -> Chunks:
        """For a client that runs the scheduler, and so names the knobs itself."""
        deployment, call = self._deployment, request.call
        if deployment.is_pinned and call not in [
            phase_setting.call for phase_setting in deployment.setting.phase_settings
        ]:
            raise InputError(
                f"This server runs its profile only, {deployment.setting}. To try other settings, "
                "start one without --profile."
            )
        deployment.policy.require_possible(call.solver_config, call.is_guided)
        deployment.policy.spec.require_instruction(request.obs, NO_INSTRUCTION)
        chunks = await self.engine.sample(request)
        self._record(request.obs, chunks.actions[:, 0])
        return chunks

    async def sample_for_stock(self, obs: Observation, wants_whole: bool = False) -> Array:
        """Chunks [B, H or s, A] at the server's own setting."""
        if self._beyond_stock:
            raise InputError(
                f"This server's setting needs {self._beyond_stock}, which a stock client cannot "
                "run. Use vlatune.Client."
            )
        setting, spec = self._deployment.setting, self.reader.policy
        spec.require_instruction(obs, NO_INSTRUCTION)
        if not self._options.cuts and (self._deployment.is_pinned or self._options.s):
            self._log("stock", f"A stock client is asking: it must run {self.s} actions a chunk.")
        noise = self._generator.standard_normal(
            (len(obs), setting.K, *spec.noise_shape), np.float32
        )
        request = InferenceRequest(setting.solver_config, obs, noise * setting.noise_mode.scale)
        candidates = (await self.engine.sample(request)).actions
        chunks = candidates[:, 0]
        if setting.K > 1:
            score = built_in_score(setting.select, spec.gripper)
            chunks = np.stack(
                [c[rank_candidates(score, c[:, : self.s], c[:0], c[:0])[0]] for c in candidates]
            )
        self._record(obs, chunks)
        return chunks[:, : self.s] if self._options.cuts and not wants_whole else chunks

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """From a request's arrival until its reply has gone."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def _record(self, obs: Observation, chunks: Array) -> None:
        if self._recorder:
            self._recorder.add(obs, chunks.copy())

    def _log(self, kind: str, line: str) -> None:
        if time.monotonic() > self._logged.get(kind, -np.inf) + SECONDS_BETWEEN_REPEATS[kind]:
            self._logged[kind] = time.monotonic()
            log.warning("%s", line)
