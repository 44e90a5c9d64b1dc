"""What a user asks of `vlatune serve`."""

import ipaddress
import os
from typing import Annotated, Self

from pydantic import Field, model_validator

from vlatune.actions import ActionKind
from vlatune.config import CameraMapping, PathText, int_range
from vlatune.control.knobs import Knobs
from vlatune.wire.connections import KEY_VARIABLE

Port = Annotated[int, int_range(0, 65_535)]  # 0 takes any that is free
USUAL_GROOT_PORT = 5555
FOR_A_ROBOT = {"sim", "shadow", "trace"}
FOR_CLIENTS = {"host", "port", "groot_port", "api_key", "no_auth", "cut", "no_cut", "rate", "env"}


class ServeOptions(Knobs):
    profile: PathText | None = None
    model: PathText | None = None
    env: str | None = None
    device: str | None = None
    dtype: str | None = None
    rate: float | None = Field(None, gt=0)
    action_kind: ActionKind | None = None
    prompt: str = Field("", max_length=10_000)
    camera: CameraMapping = Field(default_factory=dict)
    host: str = "127.0.0.1"
    port: Port = 8000
    groot_port: Port | None = None
    api_key: str | None = Field(default_factory=lambda: os.environ.get(KEY_VARIABLE) or None)
    no_auth: bool = False
    cut: bool = False
    no_cut: bool = False
    record: PathText | None = None
    robot: PathText | None = None
    sim: bool = False
    shadow: bool = False
    trace: PathText | None = None

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        return ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)

    @property
    def cuts(self) -> bool:
        """Whether stock clients get only the first s actions of each chunk."""
        return self.cut or (self.profile is not None and not self.no_cut)

    @model_validator(mode="after")
    def _cuts_or_not(self) -> Self:
        if self.cut and self.no_cut:
            raise ValueError("--cut and --no-cut are opposites. Leave one out.")
        return self

    @model_validator(mode="after")
    def _serves_clients_or_a_robot(self) -> Self:
        for key in sorted(self.model_fields_set & (FOR_CLIENTS if self.robot else FOR_A_ROBOT)):
            relation = "does not go with" if self.robot else "needs"
            raise ValueError(f"--{key.replace('_', '-')} {relation} --robot.")
        return self

    @model_validator(mode="after")
    def _others_need_a_key(self) -> Self:
        if not self.address.is_loopback and not self.api_key and not self.no_auth:
            raise ValueError(
                f"Anyone who can reach {self.host} could use this server. Set ${KEY_VARIABLE} "
                "or --api-key, or say --no-auth."
            )
        return self
