"""What vlatune knows about each type of lerobot policy, beyond what lerobot's interface says."""

from enum import Enum, auto
from typing import NamedTuple

# The traits, and all of internals.py, were read from the source of this release.
LEROBOT_VERSION = "0.7.1"


class History(Enum):
    """How a policy is given earlier observations."""

    NONE = auto()
    QUEUES = auto()  # it keeps the last `n_obs_steps` observations in queues
    MEMORY = auto()  # if its config asks for them, it takes spaced observations in its batch


class Traits(NamedTuple):
    """The facts about one type of policy.

    Attributes:
        flow_method: The path from the policy to the method that calls `euler_integrate`, if any.
        step_count: The path to the attribute that holds the number of solver steps, if the velocity
            reads a step's index.
        backbones: The config's keys that name a pretrained model, which the constructor loads.
        is_deterministic: Whether the policy draws no random numbers.
        history: How the policy is given earlier observations.
        reads_language: Whether the policy needs an instruction.
        needs_trained_size: Whether it takes frames as they come, unless its config resizes them.
        has_uniform_noise: Whether its flow starts from uniform noise between −1 and 1.
        keeps_padding: Whether its postprocessor takes actions padded to `max_action_dim`.
        cuts_chunk: Whether it returns only `n_action_steps` actions of the chunk that it predicts.
        needs_bf16: Whether its code casts to bf16, so that it cannot run in fp32.
    """

    flow_method: str | None = None
    step_count: str | None = None
    backbones: tuple[str, ...] = ()
    is_deterministic: bool = False
    history: History = History.NONE
    reads_language: bool = True
    needs_trained_size: bool = False
    has_uniform_noise: bool = False
    keeps_padding: bool = False
    cuts_chunk: bool = False
    needs_bf16: bool = False


# A type that is not listed has the default traits, and runs by lerobot's public interface alone.
TRAITS = {
    "act": Traits(is_deterministic=True, reads_language=False, needs_trained_size=True),
    "eo1": Traits(flow_method="model.sample_actions"),
    "evo1": Traits(
        flow_method="model.action_head.get_action",
        step_count="model.action_head.num_inference_timesteps",
        backbones=("vlm_model_name",),
        has_uniform_noise=True,
        keeps_padding=True,
    ),
    "groot": Traits(
        flow_method="_groot_model.action_head.get_action_with_features",
        step_count="_groot_model.action_head.num_inference_timesteps",
        backbones=("base_model_path",),
        cuts_chunk=True,
    ),
    "multi_task_dit": Traits(
        backbones=("vision_encoder_name", "text_encoder_name"),
        history=History.QUEUES,
        needs_trained_size=True,
        cuts_chunk=True,
    ),
    "pi0": Traits(flow_method="model.sample_actions"),
    "pi05": Traits(flow_method="model.sample_actions", history=History.MEMORY),
    "smolvla": Traits(flow_method="model.sample_actions", backbones=("vlm_model_name",)),
    "vla_jepa": Traits(
        flow_method="model.action_model.predict_action",
        step_count="model.action_model.num_inference_timesteps",
        backbones=("qwen_model_name", "jepa_encoder_name"),
    ),
    "vqbet": Traits(history=History.QUEUES, reads_language=False, needs_trained_size=True),
    "wall_x": Traits(
        flow_method="model.predict", backbones=("pretrained_name_or_path",), needs_bf16=True
    ),
}

# The unlisted types whose own loader renames older tensors, and raises on a missing or extra one.
STRICT_LOADERS = ("xvla",)

# The types that cannot run, each with the cause. vlatune calls a policy for many episodes at once
# and at any interval, so a chunk must follow from the observations that the scheduler passes in.
REFUSED_TYPES = {
    "gaussian_actor": "predicts single actions, not chunks",
    "lingbot_va": "keeps a KV cache of the episode from one chunk to the next",
    "longwam": "keeps its own buffer of the episode's frames",
    "praxis": "keeps its own context of the episode from one chunk to the next",
    "tdmpc": "starts each plan from its previous one",
}
