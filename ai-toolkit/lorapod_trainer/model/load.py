"""Loading the frozen transformers block by block.

Each block is quantised, offloaded or sharded as it arrives, so neither the device nor the host ever holds more than
the plan says.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from lorapod.core.threads import prefetched
from lorapod.formats.plan import Plan
from lorapod.models import RECOVERY, Expert
from lorapod.process import liveness
from lorapod.weights.resolve import ADAPTER
from lorapod_trainer.families import Family
from lorapod_trainer.layers.linear import Branch
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.frozen import load_frozen_lora
from lorapod_trainer.runtime.weight_files import Weights, naming_bad_weights, open_weights
from lorapod_trainer.transforms.offloading import Offloading
from lorapod_trainer.transforms.quantising import quantised

READERS = 8  # they wait on the disk or the network, not on a core


def load_transformers(
    family: Family, experts: Sequence[Expert], plan: Plan, weights: Weights | None = None
) -> dict[Expert, Any]:
    """Load a transformer for each expert. If `weights` is given, it is read instead of the model's files."""
    offloading = Offloading(family.device, plan.blocks, plan.offloaded_blocks, experts_share=plan.idle_expert == "host")
    sharding = None
    if plan.sharded:
        from lorapod_trainer.transforms.sharding import Sharding

        sharding = Sharding(family.device, plan.processes)
    transformers = {}
    for expert in experts:
        with contextlib.ExitStack() as stack:
            if weights is None:
                stack.enter_context(naming_bad_weights(family.paths[expert.component], family.transformer_class))
            source = weights or open_weights(family.model, family.paths[expert.component])
            transformer = empty_transformer(family, source.config)
            transformers[expert] = transformer
            for index, block in _load_blocks(family, expert, transformer, source, plan):
                if sharding:
                    sharding.shard(block)
                offloading.offload(index, block)
        if sharding:
            sharding.finish(transformer)
    offloading.install([family.blocks_of(transformer) for transformer in transformers.values()])
    return transformers


def empty_transformer(family: Family, config: Mapping[str, Any]) -> Any:
    """Build a transformer on the meta device, with the dtypes that diffusers would load its weights in."""
    with init_empty_weights(include_buffers=False):
        transformer = family.transformer_class.from_config(dict(config)).requires_grad_(False)
    precise = set(transformer._keep_in_fp32_modules or ())
    for name, parameter in transformer.named_parameters():
        if not precise & set(name.split(".")):
            parameter.data = parameter.data.to(family.dtype)
    return transformer


def _load_blocks(
    family: Family, expert: Expert, transformer: nn.Module, weights: Weights, plan: Plan
) -> Iterator[tuple[int, nn.Module]]:
    """Load all of the transformer's weights. Yield each block, with its index, as soon as it is complete."""
    assistant, recovery = _load_frozen_loras(family, expert, transformer, plan)
    blocks = family.blocks_of(transformer)
    block_of_module = _block_indexes(transformer, family.layout, blocks)
    last_module_of_block = {index: name for name, index in block_of_module.items()}
    empty_parameters = dict(transformer.named_parameters())
    width = family.model.spec.architecture(weights.config).width

    def read(name: str) -> Tensor:
        return weights.read(name, empty_parameters[name])

    def is_quantised(name: str) -> bool:
        if recovery:  # a recovery adapter offsets the error of exactly the layers that it names
            return name in recovery and not name.startswith(family.precise)
        return block_of_module[name] is not None

    with contextlib.closing(prefetched(read, empty_parameters, ahead=READERS, threads=READERS)) as tensors:
        for name, index in block_of_module.items():
            liveness.report_work()
            module = transformer.get_submodule(name)
            for key, _ in list(module.named_parameters(recurse=False)):
                setattr(module, key, nn.Parameter(next(tensors).to(family.device), requires_grad=False))
            if isinstance(module, nn.Linear):
                branches = []
                if name in recovery:
                    branches.append(recovery[name])
                if name in assistant:
                    branches.append(assistant.pop(name).merge_for_training(module))
                qtype = plan.qtype if is_quantised(name) else None
                module = quantised(module, qtype, true_product=plan.quantized_matmul)
                module.branches.extend(branches)
                module.ends_mlp = module.in_features > module.out_features == width
                transformer.set_submodule(name, module)
            if index is not None and last_module_of_block[index] == name:
                yield index, blocks[index]
    for module in transformer.modules():
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, torch.as_tensor(buffer, device=family.device))


def _block_indexes(transformer: nn.Module, layout: Layout, blocks: Sequence[nn.Module]) -> dict[str, int | None]:
    """Map the name of each module that has parameters to the index of its block, or to None outside the blocks."""
    index_of_block = {block: index for index, block in enumerate(blocks)}
    index_of_name = {
        name: index_of_block[module] for name, module in transformer.named_modules() if module in index_of_block
    }
    return {
        name: index_of_name.get(layout.block_of(name) or "")
        for name, module in transformer.named_modules()
        if list(module.parameters(recurse=False))
    }


def _load_frozen_loras(
    family: Family, expert: Expert, transformer: nn.Module, plan: Plan
) -> tuple[dict[str, Branch], dict[str, Branch]]:
    """Return the branches of the training assistant and of the recovery adapter. Either may be empty."""
    assistant: dict[str, Branch] = {}
    recovery: dict[str, Branch] = {}
    if ADAPTER in family.paths:
        assistant = load_frozen_lora(family, expert, transformer, family.paths[ADAPTER], "assistant_lora_path")
    if RECOVERY in family.paths and plan.recovery_adapter:
        recovery = load_frozen_lora(family, expert, transformer, family.paths[RECOVERY], "the adapter in qtype")
    return assistant, recovery
