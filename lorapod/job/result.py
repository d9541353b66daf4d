"""The `train` result, from a trainer's events or, for a trainer that sends none, from its files."""

from pathlib import Path
from typing import Any

from lorapod import events
from lorapod.errors import JobError
from lorapod.job.prepare import Checked, Prepared
from lorapod.job.record import Record
from lorapod.jobfile.checks import trained_experts
from lorapod.jobfile.prompts import previews_of
from lorapod.lorafile import verified_lora
from lorapod.outputs import Outputs
from lorapod.weights.components import is_whole_safetensors

MOST_SAMPLES = 100
MOST_WARNINGS = 50
_LONGEST_PROMPT = 500


def file_times(outputs: Outputs) -> dict[Path, int]:
    files = [*outputs.saves().get(None, []), *(path for _, _, path in outputs.samples())]
    return {path: path.stat().st_mtime_ns for path in files}


def read_files(job: Prepared, record: Record, earlier: dict[Path, int], *, exited_cleanly: bool) -> None:
    """Fill in the events that ostris/ai-toolkit does not send, from the files that differ from `earlier`."""
    outputs = Outputs.of(job.name, job.process)
    new = {path for path, written in file_times(outputs).items() if earlier.get(path) != written}
    prompts = [preview.prompt for preview in previews_of(job.model, job.process)]
    for step, index, path in outputs.samples():
        if path in new:
            record.add(events.Sample(path=str(path), step=step, prompt=prompts[index] if index < len(prompts) else ""))
    # It saves before its last previews, so the LoRA may be whole although it was stopped or crashed.
    finals = [outputs.lora(expert) for expert in trained_experts(job.model, job.process)]
    if all(path in new and (exited_cleanly or is_whole_safetensors(path)) for path in finals):
        record.add(events.Saved(step=job.process.train.steps, final=True))
    elif steps := outputs.saved_steps():
        record.add(events.Saved(step=steps[-1], final=False))


def train_result(
    job: Checked, record: Record, *, device: str | None, resumed_from: int, usd_per_hour: float | None
) -> dict[str, Any]:
    saved, train = record.saved, job.process.train
    finished = saved is not None and saved.final
    loras = _loras(job, saved) if saved else []
    timings = record.timings()
    seconds = round(sum(timings.values()), 3)
    return {
        "job_name": job.name,
        "model": job.model.key,
        "output_path": job.process.training_folder,
        "loras": loras,
        "samples": _samples(record.samples),
        "steps_done": saved.step if saved else 0,
        "steps_total": train.steps,
        "resumed_from_step": resumed_from,
        "replayed": resumed_from >= train.steps,
        "finished": finished,
        "stop_reason": "completed" if finished else "terminated",
        "loss": {"first": saved and saved.first_loss, "last": saved and saved.last_loss},
        "trainable_parameters": record.ready and record.ready.trainable_parameters,
        "peak_memory_bytes": saved and saved.peak_memory_bytes,
        "dataset": job.report if isinstance(job, Prepared) else None,
        "captions_path": record.captions,
        "plan": {"device": device, "dtype": train.dtype, "gradient_checkpointing": train.gradient_checkpointing},
        "timings": timings,
        "cost": {
            "gpu": record.gpu,
            "seconds": seconds,
            "usd_per_hour": usd_per_hour,
            "usd": None if usd_per_hour is None else round(usd_per_hour * seconds / 3600, 4),
        },
        "warnings": list(dict.fromkeys(record.warnings))[:MOST_WARNINGS],
    }


def _loras(job: Checked, saved: events.Saved) -> list[dict[str, Any]]:
    outputs, step = Outputs.of(job.name, job.process), None if saved.final else saved.step
    try:
        return [
            # A job that was stopped early may not have reached every expert.
            verified_lora(outputs.lora(expert, step), must_have_learned=saved.final)
            | ({"expert": expert.name} if expert.name else {})
            for expert in trained_experts(job.model, job.process)
        ]
    except JobError as error:
        # A bad file must not pass for a result, nor keep the corrected job from its name.
        aside = outputs.set_aside()
        raise JobError(error.code, f"{error} This run's files are now in {aside}." if aside else str(error)) from None


def _samples(samples: list[events.Sample]) -> list[dict[str, Any]]:
    """Over the cap, the middle goes: the before and the after are what people compare."""
    if len(samples) > MOST_SAMPLES:
        samples = samples[: MOST_SAMPLES // 2] + samples[-MOST_SAMPLES // 2 :]
    return [{"path": s.path, "step": s.step, "prompt": s.prompt[:_LONGEST_PROMPT]} for s in samples]
