"""The facts about a trained LoRA that its model card and its report show."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import BaseModel

from lorapod.config.checks import trained_experts
from lorapod.config.distilled import distilled_source, previewed_distilled
from lorapod.config.samples import previews_of
from lorapod.config.schema import ProcessConfig
from lorapod.config.single_files import is_single_file, transformer_sources
from lorapod.core import urls
from lorapod.core.redact import Redactor
from lorapod.data.default_samples import DRIFT_PROMPT
from lorapod.formats.metrics import Curve, read_metrics
from lorapod.formats.model_file import ModelFile
from lorapod.formats.output_folder import OutputFolder, parse_preview_key
from lorapod.formats.records import Save, StoredPreview
from lorapod.formats.scores import recommended_step, scores_in
from lorapod.models import Model, stock_model
from lorapod.run_state.recommendation import Recommendation

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MAX_TEXT_LENGTH = 1000


class LoraFile(BaseModel):
    file: str
    expert: str | None = None
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    name: str
    model: Model
    process: ProcessConfig
    steps: int
    loras: list[LoraFile]  # the files that the user should load
    last_loras: list[LoraFile] = field(default_factory=list)  # the last step's files, if validation chose `loras`
    saves: list[Save] = field(default_factory=list)  # those in the store, which the report links to
    recommendation: Recommendation = field(default_factory=Recommendation)
    previews: list[StoredPreview]
    has_pairs: bool | None = None  # whether a dataset has control images; None if the datasets could not be read
    model_files: Mapping[str, ModelFile] = field(default_factory=dict)  # from `found_files`
    uses_builtin_trainer: bool = True
    redactor: Redactor = field(default_factory=Redactor)

    @classmethod
    def in_folder(cls, model: Model, process: ProcessConfig, outputs: OutputFolder) -> "TrainingSummary":
        """Describe the output folder of a trainer that ran without a worker."""
        steps = outputs.newest_step()
        best_step = recommended_step(scores_in(curves_in(outputs)), steps) if process.validation else steps
        last_loras = []
        best_loras = []
        for expert in trained_experts(model, process):
            last_loras.append(LoraFile(file=outputs.lora(expert).name, expert=expert.name, step=steps))
            path = outputs.lora(expert, None if best_step == steps else best_step)
            best_loras.append(LoraFile(file=path.name, expert=expert.name, step=best_step))
        prompts = dict(enumerate(preview.prompt for preview in previews_of(model, process)))
        return cls(
            name=outputs.name,
            model=model,
            process=process,
            steps=steps,
            loras=best_loras,
            last_loras=last_loras if process.validation else [],
            previews=[
                StoredPreview(file=outputs.key(path), step=step, prompt=prompts.get(index, ""))
                for step, index, path in outputs.samples()
            ],
        )

    def text(self, text: str) -> str:
        """Mask secrets in a user's text, and then shorten it. In the other order, half a secret could stay."""
        text = self.redactor.text(text)
        if len(text) <= _MAX_TEXT_LENGTH:
            return text
        return f"{text[:_MAX_TEXT_LENGTH]}…"

    def source_name(self, source: str) -> str:
        """Name a source of weights. A link is named by its host alone."""
        return self.text(urls.label(source))

    @property
    def best_loras(self) -> list[LoraFile]:
        """The best checkpoints, if validation chose earlier ones than the last."""
        return self.loras if self.last_loras and self.last_loras != self.loras else []

    @property
    def other_recommended_step(self) -> int | None:
        """The step of the recommended save, unless `loras` are that save."""
        step = self.recommendation.step
        return None if step in {lora.step or self.steps for lora in self.loras} else step

    @property
    def trigger(self) -> str:
        return ", ".join(self.triggers)

    @property
    def triggers(self) -> list[str]:
        return [self.text(word) for word in self.process.trigger_words]

    @property
    def first_previews_label(self) -> str:
        """What the previews of step 0 show."""
        return "Starting LoRA" if any(self.process.network.pretrained_lora_path) else "Base model"

    @property
    def own_weights(self) -> str | None:
        """The folder, repo or files of the user's own weights, or None if the job used the stock weights."""
        sources = transformer_sources(self.model, self.process.model).values()
        if all(stock_model(source) == self.model for source in sources):
            return None
        return " and ".join(dict.fromkeys(map(self.source_name, sources)))

    @property
    def distilled_weights(self) -> str | None:
        """The repo or folder of the distilled model on which the LoRA is used, if there is one."""
        source = distilled_source(self.model, self.process.model)
        return source and self.source_name(source)

    @property
    def preview_weights(self) -> str | None:
        """The repo or folder that previews are generated on, or None if the model leaves no choice."""
        if self.model.distilled is None:
            return None
        if previewed_distilled(self.model, self.process):
            return self.distilled_weights
        return self.own_weights or self.model.makers_repo

    @property
    def base_repo(self) -> str:
        """The Hub repo of the job's own weights, or else that of the stock model."""
        own = self.own_weights
        if own and _REPO.fullmatch(own) and not os.path.lexists(own) and not is_single_file(own):
            return own
        return self.model.makers_repo

    @property
    def gallery(self) -> list[StoredPreview]:
        """The round of previews that is nearest to the step of the final LoRA."""
        final_step = max((lora.step or self.steps for lora in self.loras), default=self.steps)
        rounds = {preview.step for preview in self.previews if preview.step}
        nearest = min(rounds, key=lambda step: (abs(step - final_step), step), default=None)
        shown = (preview for preview in self.previews if preview.step == nearest and preview.prompt != DRIFT_PROMPT)
        return sorted(shown, key=step_and_prompt_index)


def step_and_prompt_index(preview: StoredPreview) -> tuple[int, int]:
    """Return a preview's step and its prompt's position, as its file name gives them."""
    return parse_preview_key(preview.file) or (0, 0)


def curves_in(outputs: OutputFolder) -> dict[str, Curve]:
    """Read a job's losses and scores. ostris/ai-toolkit writes none."""
    if outputs.metrics.exists():
        return read_metrics(outputs.metrics.read_bytes())
    return {}
