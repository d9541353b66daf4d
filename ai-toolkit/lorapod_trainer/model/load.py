"""Loading the frozen transformers block by block. Each block is quantised, offloaded or sharded as it arrives,
so neither the device nor the host ever holds more than the plan says."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from lorapod.core.threads import prefetched
from lorapod.formats.plan import Plan
from lorapod.models import RECOVERY, Expert
from lorapod.weights.resolve import ADAPTER
from lorapod_trainer.families import Family
from lorapod_trainer.layers.linear import Branch
from lorapod_trainer.model.adapters.frozen import frozen_branches, layers_in
from lorapod_trainer.runtime.weight_files import Shards, Weights, naming_bad_weights
from lorapod_trainer.transforms.offloading import Offloading
from lorapod_trainer.transforms.quantising import quantised

_READERS = 8  # they wait on the disk or the network, not on a core


def load_transformers(
    family: Family, experts: Sequence[Expert], plan: Plan, weights: Weights | None = None
) -> dict[Expert, Any]:
    """`weights` stands in for the model's files."""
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
            source = weights or Shards(family.paths[expert.component])
            transformer = transformers[expert] = empty_transformer(family, source.config)
            for index, block in _filled_blocks(family, expert, transformer, source, plan):
                if sharding:
                    sharding.shard(block)
                offloading.park(index, block)
        if sharding:
            sharding.finish(transformer)
    offloading.install([family.blocks_of(transformer) for transformer in transformers.values()])
    return transformers


def empty_transformer(family: Family, config: Mapping[str, Any]) -> Any:
    """With its weights on the meta device, in the dtypes that diffusers would load them in."""
    with init_empty_weights(include_buffers=False):
        transformer = family.transformer_class.from_config(dict(config)).requires_grad_(False)
    precise = set(transformer._keep_in_fp32_modules or ())
    for name, parameter in transformer.named_parameters():
        if not precise & set(name.split(".")):
            parameter.data = parameter.data.to(family.dtype)
    return transformer


def _filled_blocks(
    family: Family, expert: Expert, transformer: nn.Module, weights: Weights, plan: Plan
) -> Iterator[tuple[int, nn.Module]]:
    """Fills the whole transformer, and yields each block as soon as it is complete."""
    assistant, recovery = (_branches(family, expert, transformer, part, plan) for part in (ADAPTER, RECOVERY))
    blocks = {block: index for index, block in enumerate(family.blocks_of(transformer))}
    block_names = {name: blocks[module] for name, module in transformer.named_modules() if module in blocks}
    owners = [
        (name, block_names.get(".".join(name.split(".")[:2])))
        for name, module in transformer.named_modules()
        if list(module.parameters(recurse=False))
    ]
    last_owners = {index: name for name, index in owners}
    empty = dict(transformer.named_parameters())
    in_order = list(blocks)

    def read(name: str) -> Tensor:
        return weights.read(name, empty[name])

    with contextlib.closing(prefetched(read, empty, ahead=_READERS, threads=_READERS)) as tensors:
        for name, index in owners:
            module = transformer.get_submodule(name)
            for key, _ in list(module.named_parameters(recurse=False)):
                setattr(module, key, nn.Parameter(next(tensors).to(family.device), requires_grad=False))
            if isinstance(module, nn.Linear):
                branches = [recovery[name]] if name in recovery else []
                if name in assistant:
                    branches.append(assistant.pop(name).merge_for_training(module))
                # A recovery adapter offsets the error of exactly the layers that it names.
                chosen = name in recovery and not name.startswith(family.precise) if recovery else index is not None
                module = quantised(module, plan.qtype if chosen else None, true_product=plan.quantized_matmul)
                module.branches.extend(branches)
                transformer.set_submodule(name, module)
            if index is not None and last_owners[index] == name:
                yield index, in_order[index]
    for module in transformer.modules():
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, torch.as_tensor(buffer, device=family.device))


def _branches(family: Family, expert: Expert, transformer: nn.Module, part: str, plan: Plan) -> dict[str, Branch]:
    if part not in family.paths or (part == RECOVERY and not plan.recovery_adapter):
        return {}
    path, key = family.paths[part], "assistant_lora_path" if part == ADAPTER else "the adapter in qtype"
    misfit = f"The adapter {path} does not fit this transformer (at {{}}): set {key} to a plain LoRA made for it."
    return frozen_branches(family, transformer, layers_in(path, expert), misfit)
