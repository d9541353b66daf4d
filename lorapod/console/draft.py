"""The settings of the next job: what the user has chosen, and the defaults that follow from the model."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from lorapod.client import Job
from lorapod.config.schema import DatasetConfig
from lorapod.console.dataset import ConsoleDataset
from lorapod.console.form import SettingsForm
from lorapod.console.form_checks import NO_ENDPOINT, CheckedForm, check_form, parse_params
from lorapod.console.setting_text import JOB_OWN_PARAMS, describe_changes
from lorapod.core.errors import JobError, join_problems
from lorapod.core.validation import as_list
from lorapod.models import MODELS, Model
from lorapod.models.choice import GOALS, RECOMMENDED
from lorapod.preflight.single_video import video_params

FIELDS_OF_A_KIND = ("model", "resolution", "num_frames", "from_lora")


class Draft(BaseModel):
    form: SettingsForm = SettingsForm()
    chosen_kind: str | None = None  # None until the user chooses
    other_kinds: dict[str, dict[str, str]] = {}  # the fields that were left behind with each other kind

    @property
    def model(self) -> Model:
        """The chosen model, or else the one in LORAPOD_MODEL if it suits the kind, or else the recommended one."""
        if self.form.model in MODELS:
            return MODELS[self.form.model]
        usual = MODELS.get(os.environ.get("LORAPOD_MODEL", ""))
        if usual and self.chosen_kind in (None, *usual.kinds):
            return usual
        return MODELS[RECOMMENDED.get(self.chosen_kind or "", RECOMMENDED["image"])]

    @property
    def kind(self) -> str:
        """What the user wants to teach: "image", "video" or "edit"."""
        model = self.model
        return self.chosen_kind if self.chosen_kind and self.chosen_kind in model.kinds else model.kind

    def choose_kind(self, kind: str) -> None:
        """Switch to a kind, with the model and sizes that it last had. A new kind keeps a model that can learn it."""
        if kind not in GOALS:
            raise JobError("invalid_request", "Choose what to teach: images, video or an edit.")
        if kind != self.kind:
            left = {name: getattr(self.form, name) for name in FIELDS_OF_A_KIND}
            fresh = left if kind in self.model.kinds else dict.fromkeys(FIELDS_OF_A_KIND, "")
            self.other_kinds[self.kind] = left
            self.form = self.form.model_copy(update=self.other_kinds.pop(kind, fresh))
        self.chosen_kind = kind

    def choose_model(self, key: str) -> None:
        """Switch to a model. What is taught stays as it is, if that model can learn it."""
        if key not in MODELS:
            raise JobError("invalid_request", "lorapod has no such model. Choose one in Settings.")
        model = MODELS[key]
        self.choose_kind(self.kind if self.kind in model.kinds else model.kind)
        self.form.model = key

    def start_from(self, model_key: str, loras: list[str]) -> None:
        """Make the next job start from a LoRA of this model: one file, or one for each expert."""
        self.choose_model(model_key)
        self.form.from_lora = "\n".join(loras)

    def update(self, values: Mapping[str, Any]) -> None:
        """Set the kind and any of the form's fields. Text is kept even if it is not valid."""
        fields = dict(values)
        if "kind" in fields:
            self.choose_kind(fields.pop("kind"))
        if "model" in fields:
            self.choose_model(fields.pop("model"))
        try:
            self.form = SettingsForm.model_validate(self.form.model_dump() | fields)
        except ValidationError:
            raise JobError("invalid_request", "That is not one of the choices. Reload the page.") from None

    def problems(self) -> dict[str, str]:
        """Return a message for each field whose value cannot be used."""
        return self._checked().problems

    def sizes(self, dataset: ConsoleDataset) -> dict[str, Any]:
        """Return the `resolution` and `num_frames` in effect."""
        config = self.dataset_config(dataset)
        return {"resolution": list(config.resolution), "num_frames": config.num_frames}

    def dataset_config(self, dataset: ConsoleDataset) -> DatasetConfig:
        """Return the settings by which the dataset is cropped and cut. A bad value counts as an empty field."""
        params = self._checked().params
        _, process = parse_params(self.model, params | self._clip_params(params, dataset))
        return process.datasets[0]

    def request(self, dataset: ConsoleDataset) -> dict[str, Any]:
        """Build the request for `Client.prepare`. Raise if a field is bad, or if an edit has no pairs."""
        checked = self._checked()
        checked.problems.pop("endpoint", None)  # It is no part of the request.
        if checked.problems:
            raise JobError("invalid_request", join_problems(list(checked.problems.values())))
        is_edit = self.kind == "edit"
        if is_edit and not (dataset.is_empty() or dataset.has_pairs()):
            # A model that also generates would train on the rest as photos.
            raise JobError(
                "dataset",
                "An edit needs 'before' images. On the Data page, add one with the same file name as each 'after' "
                "image, or choose another thing to teach.",
            )

        sources: dict[str, Any] = dict(dataset.source_params(with_controls=is_edit))
        params = sources | checked.params | sources | self._clip_params(checked.params, dataset)
        if "datasets" in sources and checked.params.get("datasets"):
            params["datasets"] = [*sources["datasets"], *as_list(checked.params["datasets"])]
        request = {"model": self.model.key, "params": params}
        return request | {"runpod": checked.runpod_block} if checked.runpod_block else request

    def target(self) -> dict[str, str]:
        """Return the keyword arguments that tell `Client.prepare` where the job runs."""
        if self.form.where == "local":
            return {}
        if self.form.where == "pod":
            return {"pod": self.form.gpu}
        if not self.form.endpoint.strip():
            raise JobError("invalid_request", NO_ENDPOINT)
        return {"endpoint": self.form.endpoint.strip()}

    def without_secrets(self) -> Self:
        other_kinds = {
            kind: SettingsForm.model_validate(fields).without_secrets().model_dump(include=set(FIELDS_OF_A_KIND))
            for kind, fields in self.other_kinds.items()
        }
        return self.model_copy(update={"form": self.form.without_secrets(), "other_kinds": other_kinds})

    @classmethod
    def from_job(cls, job: Job, current: "Draft", *, has_pairs: bool = False) -> tuple["Draft", list[str]]:
        """Return a draft with the settings that a job was asked for, and a line for each that this changes.

        `has_pairs` tells that the job taught an edit, where its request does not show that.
        """
        request = job.request
        status = job.status
        asked = {key: value for key, value in (request.get("params") or {}).items() if value is not None}
        params = {key: value for key, value in asked.items() if key not in JOB_OWN_PARAMS}
        form = SettingsForm.from_params(params, request.get("runpod") or {}).without_secrets()
        form.model = status.model
        form.where = status.where
        form.endpoint = status.endpoint or ""

        draft = current.model_copy(deep=True)
        model = MODELS[status.model]
        entries = [asked, *as_list(asked.get("datasets", []))]
        has_pairs = has_pairs or any(isinstance(entry, dict) and entry.get("control_path") for entry in entries)
        draft.choose_kind("edit" if has_pairs and "edit" in model.kinds else model.kind)
        unused = form.unused_fields(model, draft.kind)
        draft.form = form.model_copy(update={name: getattr(draft.form, name) for name in unused})
        current_form = current.form.model_copy(update={"model": current.model.key})
        return draft, describe_changes(current_form, draft.form, unused)

    def _checked(self) -> CheckedForm:
        return check_form(self.form, self.model, self.kind)

    def _clip_params(self, params: dict[str, Any], dataset: ConsoleDataset) -> dict[str, Any]:
        """Return the sizes that clips need and the user has not set, because most presets are for still images."""
        if self.model.kind != "video" or not dataset.has_clips():
            return {}
        parsed, _ = parse_params(self.model, params)
        if parsed.num_frames == 1:
            return {}
        sizes = video_params(self.model, parsed.model_copy(update={"num_frames": None}))
        return {param: value for param, value in sizes.items() if params.get(param) is None}
