"""What the report and the model card say about the kind of adapter: a LoRA, or a LoKr."""

from lorapod.config.schema import NetworkConfig
from lorapod.report.summary import TrainingSummary


def description(network: NetworkConfig) -> str:
    """Return the words that follow "trained", such as "at rank 16"."""
    rank = f"rank {network.lora_rank}" if network.has_rank else "full rank"
    if network.is_lokr:
        return f"as a LoKr with factor {network.lokr_factor}, at {rank}"
    return f"at {rank}"


def pipeline_loads(trained: TrainingSummary) -> bool:
    """Return whether diffusers' `load_lora_weights` takes the job's files."""
    return not trained.process.network.is_lokr or trained.model.spec.snippet.pipeline_loads_lokr


def transformer_prefix(trained: TrainingSummary) -> str | None:
    """Return the prefix with which the transformer's `load_lora_adapter` takes the job's LoKr, if there is one."""
    if not trained.uses_builtin_trainer:  # it may name the layers otherwise, and diffusers would then load none
        return None
    return trained.model.spec.snippet.lokr_prefix
