"""Which of a model's layers a job trains."""

from lorapod.config.schema import NetworkConfig, ProcessConfig
from lorapod.models import Model


def trained_network(model: Model, process: ProcessConfig) -> NetworkConfig:
    """Return the job's `network` section, with a filter that also leaves out the blocks that training never runs.

    Those are the blocks that see only control pictures, in a job that has none.
    """
    network = process.network
    if any(dataset.control_folders for dataset in process.datasets):
        return network
    blocks = model.spec.architecture(model.stock_config).blocks
    idle_lists = sorted({name.rpartition(".")[0] for name, block in blocks if block.stream == "controls"})
    ignored = [*network.network_kwargs.ignore_if_contains, *(f"transformer.{name}." for name in idle_lists)]
    layer_filter = network.network_kwargs.model_copy(update={"ignore_if_contains": ignored})
    return network.model_copy(update={"network_kwargs": layer_filter})
