"""What a LoRA adds to one of FLUX's layers, ours beside peft's: `python -m benchmarks.branch`.

A forward and a backward pass of 4,608 tokens through a bf16 Linear of width 3,072, at rank 16, on the meta device.
"""

from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.tracing import Trace
from lorapod.config.schema import NetworkConfig
from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.lora import Lora

TOKENS, WIDTH, RANK = 4608, 3072, 16


@dataclass(frozen=True)
class Cost:
    operations: int
    moved_bytes: int  # read and written
    kept_bytes: int  # for the backward pass, beyond the layer's input


def _layer() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16, device="meta").requires_grad_(False)


def _ours() -> nn.Module:
    model = nn.Sequential(FrozenLinear(_layer()))
    Lora(model, Layout(blocks=("0",)), NetworkConfig(linear=RANK), torch.bfloat16, torch.Generator(), file_stem=str)
    return model


def _pefts(dtype: torch.dtype) -> nn.Module:
    model = inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["0"]), nn.Sequential(_layer()))
    model[0].lora_A.to(dtype)
    model[0].lora_B.to(dtype)
    return model


def _cost(model: nn.Module) -> Cost:
    rows, gradient = (torch.empty(1, TOKENS, WIDTH, dtype=torch.bfloat16, device="meta") for _ in range(2))
    wanted = [rows.requires_grad_(), *(weight for weight in model.parameters() if weight.requires_grad)]
    with (trace := Trace()).counting() as counts:
        output = model(rows)
        kept = trace.live_bytes - output.nbytes
        torch.autograd.grad(output, wanted, gradient)
    return Cost(counts.operations, counts.moved_bytes + counts.product_bytes, kept)


def added_costs() -> dict[str, Cost]:
    """Beyond those of the layer with no LoRA."""
    base = vars(_cost(_layer()))
    models = {"ours": _ours(), "peft, fp32 weights": _pefts(torch.float32), "peft, bf16": _pefts(torch.bfloat16)}
    return {
        name: Cost(**{key: value - base[key] for key, value in vars(_cost(model)).items()})
        for name, model in models.items()
    }


if __name__ == "__main__":
    for name, cost in added_costs().items():
        moved, kept = cost.moved_bytes / 1e6, cost.kept_bytes / 1e6
        print(f"{name}: {cost.operations} operations, {moved:.0f} MB read and written, {kept:.1f} MB kept")
