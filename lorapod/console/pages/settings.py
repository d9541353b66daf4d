"""Settings: a few up front, the rest folded away, and the same request as text."""

import functools
from typing import Any

import gradio as gr

from lorapod.config.presets import preset_defaults
from lorapod.console.form import Form, as_curl, as_yaml
from lorapod.console.render import QUIETLY, cause, html, panel
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.validation import as_list
from lorapod.models import MODELS

_PLACES = [("This computer", "local"), ("A rented pod", "pod"), ("A serverless endpoint", "endpoint")]
_FIRST_CHOICES = {"image": "flux_dev", "video": "wan22_14b", "edit": "qwen_image_edit_2509"}
_CLIPS = {"num_frames": "33", "resolution": "632"}  # the presets are for stills
_SHOWN_AT = {"endpoint": ["endpoint"], "pod": ["pod"], "image": ["pod"], "store": ["endpoint", "pod"]}
_FOLDED = {
    "name": ("Name", "Of the LoRA's file"),
    "resolution": ("Resolution", "In pixels: one, or several"),
    "num_frames": ("Frames from each clip", "For Wan; 1 trains on stills"),
    "lora_rank": ("Rank", "The LoRA's size"),
    "learning_rate": ("Learning rate", "How far a step moves"),
    "batch_size": ("Batch size", "Items in a step"),
    "seed": ("Seed", "Decides order and noise"),
}


class SettingsPage:
    def __init__(self, desk: ConsoleState, switches: dict[str, gr.Checkbox]) -> None:
        self._desk, fields = desk, dict[str, Any](switches)
        fields["model"] = gr.Dropdown(
            [(model.title, key) for key, model in MODELS.items()], label="Model", filterable=False
        )
        about = panel(elem_id="about-model")
        with gr.Row():
            fields["trigger_word"] = _text("Trigger word", "A rare word that calls it up", placeholder="such as ohwx")
            fields["steps"] = _text("Steps", "More learn more, and cost more")
            fields["max_cost_usd"] = _text(
                "Spending cap ($)", "On a rented GPU: it saves and stops", placeholder="none"
            )
        fields["where"] = gr.Radio(_PLACES, label="Run on")
        with gr.Row():
            fields["endpoint"] = _text("Endpoint id", "From lorapod deploy, or RunPod's console")
            fields["pod"] = _text("GPU", "auto is the cheapest that fits; or H100, A100")
            fields["image"] = _text("Container image", "lorapod's, in a registry", placeholder="LORAPOD_IMAGE")
            fields["store"] = _text("Store", "s3://… or hf://…, for the results", placeholder="the usual one")
        with gr.Accordion("More settings", open=False):
            with gr.Row():
                fields |= {name: _text(*words) for name, words in _FOLDED.items()}
            fields["sample_prompts"] = _text(
                "Preview prompts", "One a line", lines=2, placeholder="two of the captions"
            )
            fields["validation"] = gr.Checkbox(label="Hold some items out, and stop once it no longer improves on them")
            fields["more"] = _text(
                "Other params", "As YAML; a runpod: block too", lines=2, placeholder="save_every: 100"
            )
        with gr.Accordion("Copy as YAML or curl", open=False):
            texts = [
                gr.Textbox(label=label, lines=4, max_lines=30, buttons=["copy"], elem_classes="code", interactive=False)
                for label in ("YAML", "curl")
            ]
        self.next = gr.Button("Next: check and quote", variant="primary")

        self._fields, self.inputs = fields, list(fields.values())
        self.outputs = [about, *texts]
        fields["model"].input(self._choose_model, fields["model"], [fields[name] for name in _CLIPS], **QUIETLY)
        for name, field in fields.items():
            field.change(functools.partial(self._keep, name), field, self.outputs, **QUIETLY)
        for name in ("model", "where"):
            fields[name].change(self._shape, [fields["model"], fields["where"]], self.inputs, **QUIETLY)

    def keep_all(self, *values: Any) -> None:
        """What this page shows is what is checked, whatever another has changed."""
        self._update(dict(zip(self._fields, values, strict=True)))

    def restore(self) -> list[Any]:
        form, redactor = self._desk.kept.form, Redactor()
        values = {name: redactor.text(v) if isinstance(v, str) and redactor.finds_secret(v) else v for name, v in form}
        shapes = self._shape(form.model, form.where)
        return [shape | {"value": values[name]} for name, shape in zip(self._fields, shapes, strict=True)]

    def choose_kind(self, kind: str) -> list[Any]:
        with self._desk.editing() as kept:
            if MODELS[kept.form.model].kind != kind:
                sizes = _CLIPS if kind == "video" else dict.fromkeys(_CLIPS, "")
                kept.form = kept.form.model_copy(update={"model": _FIRST_CHOICES[kind], **sizes})
        return self.restore()

    def show(self) -> list[str]:
        form = self._desk.kept.form
        try:
            request, place = self._desk.request(), form.place() if form.endpoint or form.where != "endpoint" else {}
            texts = [as_yaml(request, place), as_curl(request, form.endpoint, self._desk.kept.link)]
        except JobError as error:
            texts = [f"# {cause(error)}"] * 2
        return [html("model", model=MODELS[form.model]), *texts]

    def _choose_model(self, key: str) -> list[Any]:
        """The sizes for clips would be refused for stills, from where they are folded away."""
        has_clips = MODELS[key].kind == "video"
        typed = self._desk.kept.form.model_dump()
        return [gr.skip() if has_clips or typed[name] != value else "" for name, value in _CLIPS.items()]

    def _keep(self, name: str, value: Any) -> list[str]:
        self._update({name: value})
        return self.show()

    def _update(self, typed: dict[str, Any]) -> None:
        with self._desk.editing() as kept:
            given = {name: value for name, value in typed.items() if value is not None}
            kept.form = Form.model_validate(kept.form.model_dump() | given)

    def _shape(self, model: str | None, where: str | None) -> list[dict[str, Any]]:
        """What is left empty shows the preset's value."""
        defaults = {"seed": 42} | preset_defaults(MODELS[model or self._desk.kept.form.model])
        shapes = {name: {"placeholder": ", ".join(map(str, as_list(value)))} for name, value in defaults.items()}
        places = {name: {"visible": where in shown} for name, shown in _SHOWN_AT.items()}
        return [gr.update(**shapes.get(name, {}), **places.get(name, {})) for name in self._fields]


def _text(label: str, info: str, **options: Any) -> gr.Textbox:
    return gr.Textbox(label=label, info=info, min_width=220, interactive=True, **options)
