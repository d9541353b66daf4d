"""Fitting a task of generating to a machine.

Offloading and streaming only cost time. Quantising and tiling change the picture a little, so they are chosen only if
nothing else fits, or if they are much faster.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lorapod.core.advice import param_name
from lorapod.core.errors import JobError
from lorapod.formats.generation import GenerationPlan, Placement, TextEncoderPlace
from lorapod.hardware.gpu_table import KNOWN_GPUS
from lorapod.hardware.machine import Machine, assumed_machine
from lorapod.hardware.nvml import GIB
from lorapod.planning.encoders import text_encoder_memories
from lorapod.planning.generation_costs import Choice, GenerationCosts, Needs
from lorapod.planning.generation_workload import GenerationWorkload
from lorapod.planning.planner import budget_of
from lorapod.planning.setups import MEMORY_KEYS, Precision, Setup, candidate_setups, precision_tiers

# A choice has to be faster than one without its drawback by these factors.
_WORTH_QUANTISING = 2
_WORTH_TILING = 1.25
_WORTH_CROWDING = 1.1  # it leaves no spare room, so the next task may have to load the model again
_WORTH_RELOADING = 1.25  # than the placement that is loaded
_SPARE_BYTES = 1.25 * GIB  # for the next task's LoRAs: enough for one more of rank 64
_STEP_DOWN_SHARES = (0.85, 0.95, 0.99)  # of the peak that ran out of memory
_UNLIMITED_RAM = 2**50


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    choice: Choice
    placement: Placement
    needs: Needs
    cost: float  # a warm request's seconds, weighted by the factors above

    @property
    def look(self) -> object:
        """The choices that change a picture."""
        precision = self.choice.setup.precision
        return precision, self.placement.quantized_matmul, self.placement.qtype_te, self.needs.tiled_shapes


def plan_generation(workload: GenerationWorkload, machine: Machine, loaded: Placement | None = None) -> GenerationPlan:
    """Return the best plan that fits. If none does, raise a JobError that says what to change.

    `machine` must count the generating process's own memory as free. `loaded` is how that process holds these weights.
    The plan has that placement again if it fits, is not much slower than the best, and gives the same pictures.
    """
    search = _Search(workload, machine, budget_of(machine))
    best = search.best()
    if best is None:
        # The estimates are on the high side, so a task that needs the safety margin is still worth trying.
        best = search.leanest(math.inf if machine.is_cpu else machine.free_bytes - GIB)  # a CPU may have swap
    if best is None:
        raise JobError("out_of_memory", _why_nothing_fits(workload, machine))
    kept = search.with_placement(loaded) if loaded else None
    if kept and kept.look == best.look and kept.cost <= _WORTH_RELOADING * best.cost:
        has_room = kept.needs.peak <= max(search.budget, best.needs.peak) and search.has_ram(kept)
        if has_room:
            return search.plan_of(kept)
    return search.plan_of(best)


def leaner_plan(workload: GenerationWorkload, machine: Machine, failed: GenerationPlan) -> GenerationPlan | None:
    """Return a plan with a lower peak than one that ran out of VRAM, or None if there is none."""
    peak = max(failed.estimated_peak_bytes.values())
    for share in _STEP_DOWN_SHARES:
        search = _Search(workload, machine, min(budget_of(machine), round(share * peak)))
        best = search.best()
        if best:
            return search.plan_of(best)
    return None


def estimate_generation(
    workload: GenerationWorkload, machine: Machine, plan: GenerationPlan, *, is_loaded: bool
) -> dict[str, float]:
    """Return the seconds of "starting" and of each `TimedPart`. `is_loaded` if the process has the plan's placement."""
    search = _Search(workload, machine, plan.budget_bytes)
    candidate = search.with_placement(plan.placement)
    assert candidate is not None, "the plan is not for this workload"
    return search.costs.seconds(candidate.choice, is_loaded=is_loaded)


class _Search:
    def __init__(self, workload: GenerationWorkload, machine: Machine, budget: int) -> None:
        self.budget = budget
        self.costs = GenerationCosts(workload, machine)
        self._workload = workload
        self._machine = machine
        self._tiers = precision_tiers(workload, machine)

    def best(self) -> _Candidate | None:
        return min(self._within(self.budget), key=lambda candidate: candidate.cost, default=None)

    def leanest(self, limit: float) -> _Candidate | None:
        return min(self._within(limit), key=lambda candidate: (candidate.needs.peak, candidate.cost), default=None)

    def with_placement(self, placement: Placement) -> _Candidate | None:
        """Return the candidate that has this placement, unless the settings rule it out. It may not fit."""
        for choices in self._choices([precision for tier in self._tiers for precision in tier]):
            for choice in choices:
                if choice.setup.offloaded == placement.offloaded_blocks and self._placement(choice) == placement:
                    return self._candidate(choice)
        return None

    def has_ram(self, candidate: _Candidate) -> bool:
        """Tell whether the RAM holds what the candidate puts there to save VRAM."""
        placement = candidate.placement
        places = (placement.idle_expert, placement.text_encoder)
        uses_host = placement.offloaded_blocks or placement.qtype_te or "host" in places
        return self._machine.is_cpu or not uses_host or candidate.needs.host <= self._machine.ram_bytes

    def plan_of(self, candidate: _Candidate) -> GenerationPlan:
        return GenerationPlan(
            placement=candidate.placement,
            tiled_shapes=candidate.needs.tiled_shapes,
            gpu=None if self._machine.is_cpu else self._machine.gpu.name,
            budget_bytes=self.budget,
            estimated_peak_bytes=candidate.needs.peaks,
            estimated_host_bytes=candidate.needs.host,
            reasons=tuple(_reasons(candidate)),
        )

    def _within(self, limit: float) -> list[_Candidate]:
        """Return the candidates that fit, from the first tier of precisions that has any."""
        for tier in self._tiers:
            fitting = [candidate for candidate in self._candidates(tier) if candidate.needs.peak <= limit]
            if fitting:
                return fitting
        return []

    def _candidates(self, precisions: list[Precision]) -> Iterator[_Candidate]:
        for choices in self._choices(precisions):
            for choice in choices:
                candidate = self._candidate(choice)
                if self.has_ram(candidate):
                    yield candidate
                if self._has_spare_room(candidate.needs) and not candidate.needs.tiled_shapes:
                    break  # offloading more would only be slower

    def _choices(self, precisions: list[Precision]) -> Iterator[list[Choice]]:
        """Yield the open choices, in lists that differ only in their offloaded blocks, fewest first."""
        places: list[TextEncoderPlace] = ["device", "disk"] if self._machine.is_cpu else ["device", "host", "disk"]
        setup_lists: list[list[Setup]] = [
            setups
            for precision in precisions
            for setups in candidate_setups(self._workload, self._machine, precision)
            if not setups[0].keeps_mlp  # that concerns only a backward pass
        ]
        texts = text_encoder_memories(self._workload, self._machine)
        for setups, text, place in itertools.product(setup_lists, texts, places):
            yield [Choice(setup=setup, text=text, text_place=place) for setup in setups]

    def _candidate(self, choice: Choice) -> _Candidate:
        needs = self.costs.needs(choice, self.budget)
        cost = self.costs.warm_seconds(choice)
        for qtype in (choice.setup.precision.qtype, choice.text.qtype):
            if qtype:
                cost *= _WORTH_QUANTISING
        if needs.tiled_shapes:
            cost *= _WORTH_TILING
        if not self._has_spare_room(needs):
            cost *= _WORTH_CROWDING
        return _Candidate(choice=choice, placement=self._placement(choice), needs=needs, cost=cost)

    def _has_spare_room(self, needs: Needs) -> bool:
        with_loras = max(needs.peaks["sampling"], needs.peaks["decoding"])
        return max(needs.peak, with_loras + _SPARE_BYTES) <= self.budget

    def _placement(self, choice: Choice) -> Placement:
        setup = choice.setup
        idle_expert: Literal["host", "device"] | None = None
        if len(self._workload.experts) > 1:
            idle_expert = "host" if setup.swaps_experts else "device"
        return Placement(
            device="cuda:0" if self._machine.device == "cuda" else self._machine.device,
            dtype=self._workload.process.train.dtype,
            qtype=setup.precision.qtype,
            recovery_adapter=setup.precision.adapter,
            quantized_matmul=setup.quantized_matmul,
            qtype_te=choice.text.qtype,
            blocks=len(self._workload.architecture.blocks),
            offloaded_blocks=setup.offloaded,
            idle_expert=idle_expert,
            padded_text=self.costs.pads_text,
            text_encoder=choice.text_place,
        )


def _reasons(candidate: _Candidate) -> Iterator[str]:
    placement = candidate.placement
    if placement.qtype:
        precision = candidate.choice.setup.precision.name
        yield f"The transformer is quantised to {precision}, which changes pictures a little."
    else:
        yield f"The transformer runs unquantised, in {placement.dtype}."
    if placement.qtype_te:
        yield f"The text encoder is quantised to {placement.qtype_te}, which changes pictures a little."
    if placement.offloaded_blocks:
        yield f"{placement.offloaded_blocks} of {placement.blocks} blocks wait in RAM."
    if placement.idle_expert == "host":
        yield "The idle expert waits in RAM."
    if placement.text_encoder == "host":
        yield "The text encoder waits in RAM."
    if placement.text_encoder == "disk":
        yield "There is no room to keep both the text encoder and the transformer, so each request loads them."
    if candidate.needs.tiled_shapes:
        yield "The VAE decodes in tiles, which changes pictures a little."


def _why_nothing_fits(workload: GenerationWorkload, machine: Machine) -> str:
    """Say what does not fit. A change of settings or of the machine is suggested only if the task then fits."""

    def fits(workload: GenerationWorkload, machine: Machine) -> bool:
        return _Search(workload, machine, budget_of(machine)).best() is not None

    fixes = []
    settings = workload.process.model
    given = [f"model.{key}" for key in MEMORY_KEYS if key != "shard" and getattr(settings, key) is not None]
    automatic = workload.with_settings(model=dict.fromkeys(MEMORY_KEYS) | {"shard": False}).process
    if given and fits(replace(workload, process=automatic), machine):
        fixes.append(f"remove {' and '.join(given)} from the settings")
    if workload.lora_values and fits(replace(workload, lora_values=0, lora_temporaries=0), machine):
        fixes.append("use fewer or smaller LoRAs")
    if fits(replace(workload, previews=workload.at_most(256, 1).previews), machine):
        sizes = ["width", "height", *(["num_frames"] if workload.model.kind == "video" else [])]
        fixes.append(f"lower {' or '.join(map(param_name, sizes))}")
    if fits(workload, replace(machine, ram_bytes=_UNLIMITED_RAM)):
        fixes.append(f"use a worker with more than {machine.ram_bytes / GIB:.0f} GiB of free RAM")
    larger = [gpu for gpu in KNOWN_GPUS.values() if gpu.vram_bytes > machine.free_bytes + GIB]
    larger.sort(key=lambda gpu: (gpu.vram_gib, -gpu.teraflops))
    enough = next((gpu for gpu in larger if fits(workload, assumed_machine(gpu, 1))), None)
    if enough:
        fixes.append(f"use an {enough.name} or a larger GPU")

    largest = max(workload.previews, key=lambda picture: picture.tokens)
    shape = f"{largest.size[0]}x{largest.size[1]}"
    if largest.frames > 1:
        shape += f" with {largest.frames} frames"
    fix = ", or ".join(fixes) or "ask for smaller pictures and use a GPU with more VRAM"
    return (
        f"Generating with {workload.model.key} at {shape} does not fit the {machine.free_bytes / GIB:.1f} GiB of free "
        f"VRAM on the {machine.gpu.name}. To make it fit, {fix}."
    )
