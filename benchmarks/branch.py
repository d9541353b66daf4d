"""Compare what lorapod's LoRA and peft's add to one of FLUX's layers: `python -m benchmarks.branch`.

It traces a forward and a backward pass of 4,608 tokens through a bf16 Linear of width 3,072, at rank 16.
"""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.tracing import Trace
from lorapod.config.schema import NetworkConfig
from lorapod_trainer.layers.linear import FrozenLinear
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.model.adapters.lora import Lora

TOKENS = 4608
WIDTH = 3072
RANK = 16


@dataclass(frozen=True)
class Cost:
    operations: int
    moved_bytes: int  # read and written
    kept_bytes: int  # for the backward pass, beyond the layer's input

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(
            self.operations - other.operations, self.moved_bytes - other.moved_bytes, self.kept_bytes - other.kept_bytes
        )


def _layer() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16, device="meta").requires_grad_(False)


def _with_lorapod_lora() -> nn.Module:
    model = nn.Sequential(OrderedDict(blocks=nn.Sequential(FrozenLinear(_layer()))))
    Lora(
        model, Layout(blocks=("blocks",)), NetworkConfig(linear=RANK), torch.bfloat16, torch.Generator(), file_stem=str
    )
    return model


def _with_peft_lora(dtype: torch.dtype) -> nn.Module:
    model = inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["0"]), nn.Sequential(_layer()))
    model[0].lora_A.to(dtype)
    model[0].lora_B.to(dtype)
    return model


def _cost(model: nn.Module) -> Cost:
    rows = torch.empty(1, TOKENS, WIDTH, dtype=torch.bfloat16, device="meta")
    gradient = torch.empty_like(rows)
    wanted = [rows.requires_grad_(), *(weight for weight in model.parameters() if weight.requires_grad)]
    trace = Trace()
    with trace.counting() as counts:
        output = model(rows)
        kept = trace.live_bytes - output.nbytes
        torch.autograd.grad(output, wanted, gradient)
    return Cost(counts.operations, counts.moved_bytes + counts.product_bytes, kept)


def added_costs() -> dict[str, Cost]:
    """Return what each kind of LoRA costs, beyond the layer without a LoRA."""
    base = _cost(_layer())
    models = {
        "lorapod": _with_lorapod_lora(),
        "peft, fp32 weights": _with_peft_lora(torch.float32),
        "peft, bf16": _with_peft_lora(torch.bfloat16),
    }
    return {name: _cost(model) - base for name, model in models.items()}


if __name__ == "__main__":
    for name, cost in added_costs().items():
        moved = cost.moved_bytes / 1e6
        kept = cost.kept_bytes / 1e6
        print(f"{name}: {cost.operations} operations, {moved:.0f} MB read and written, {kept:.1f} MB kept")
