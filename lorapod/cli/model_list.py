"""The text of the `models` command: the models for each goal, with what helps to choose among them."""

import textwrap

from lorapod.cli.terminal import Terminal
from lorapod.core.units import format_usd
from lorapod.hardware.gpu_table import LIST_PRICES, find_gpu_spec
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, RECOMMENDED, proposals
from lorapod.models.default_jobs import DEFAULT_JOBS, QUOTED_GPU
from lorapod.models.licences import describe_licence

_WIDTH = 80
_KEY_WIDTH = max(map(len, MODELS))


def print_models(terminal: Terminal) -> None:
    for kind, goal in GOALS.items():
        terminal.answer(goal, "bold underline")
        for model in proposals(kind):
            terminal.answer(f"  {_headline(model, kind)}", "bold")
            terminal.answer(_wrapped(model.purpose, indent=4))
            terminal.answer(_wrapped(describe_licence(model), indent=4))
        terminal.answer("")

    hourly_price = format_usd(3600 * (find_gpu_spec(QUOTED_GPU).usd_per_second or 0))
    notes = (
        f"Start with {RECOMMENDED['image']} for images, {RECOMMENDED['video']} for video, or {RECOMMENDED['edit']} "
        "for edits.",
        f"The figures are estimates for a default job. The price is for an {QUOTED_GPU} at {hourly_price} an hour, "
        f"{LIST_PRICES}. The VRAM is the least that fits, with 32 GiB of RAM, and more is faster. A video model that "
        "takes photos is quoted for photos, and clips cost more. To quote your own job, run `lorapod plan`.",
        "To use a gated model, accept its terms on Hugging Face and set HF_TOKEN.",
    )
    for note in notes:
        terminal.answer(_wrapped(note, indent=0))


def _headline(model: Model, kind: str) -> str:
    job = DEFAULT_JOBS[model.key, kind]
    facts = [model.key.ljust(_KEY_WIDTH), f"{job.min_vram_gb} GB of VRAM", f"about {format_usd(job.usd)}"]
    if model.key == RECOMMENDED[kind]:
        facts.append("(recommended)")
    if model.gated:
        facts.append("(gated)")
    return "  ".join(facts)


def _wrapped(text: str, indent: int) -> str:
    return textwrap.indent(textwrap.fill(text, _WIDTH - indent), " " * indent)
