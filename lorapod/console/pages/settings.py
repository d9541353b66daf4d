"""The Settings tab: the main settings, the others in a folded section, and the request as text to copy."""

import functools
from typing import Any

import gradio as gr

from lorapod.client.display import describe_default_job
from lorapod.config.presets import preset_defaults
from lorapod.console.form import SettingsForm
from lorapod.console.render import IN_BACKGROUND, error_message, html, panel
from lorapod.console.request_text import as_curl, as_yaml
from lorapod.console.state import ConsoleState
from lorapod.core.errors import JobError
from lorapod.core.redact import Redactor
from lorapod.core.validation import as_list
from lorapod.models import MODELS
from lorapod.models.choice import GOALS, RECOMMENDED, proposals
from lorapod.models.licences import terms_of

_WHERE_CHOICES = [("This computer", "local"), ("A rented pod", "pod"), ("A serverless endpoint", "endpoint")]
_CLIP_SIZES = {"num_frames": "33", "resolution": "632"}  # filled in for video, because most presets are for stills
# The fields that are visible only for some choices of "Run on".
_VISIBLE_ON = {"endpoint": ["endpoint"], "pod": ["pod"], "image": ["pod"], "store": ["endpoint", "pod"]}


class SettingsPage:
    def __init__(self, state: ConsoleState, checkboxes: dict[str, gr.Checkbox]) -> None:
        """Create the tab. `checkboxes` are the fields of the form that the Data tab shows."""
        self._state = state
        fields: dict[str, Any] = dict(checkboxes)  # by their names in SettingsForm
        model_choices = [(f"{model.title} ({', '.join(model.kinds)})", model.key) for model in proposals(*GOALS)]
        fields["model"] = gr.Dropdown(model_choices, label="Model", filterable=False)
        about_model = panel(elem_id="about-model")
        fields |= _main_fields()
        with gr.Accordion("More settings", open=False):
            fields |= _advanced_fields()
        with gr.Accordion("Copy as YAML or curl", open=False):
            yaml_box = _code_box("YAML")
            curl_box = _code_box("curl")
        self.next_button = gr.Button("Next: check and quote", variant="primary")

        self._fields = fields
        self.inputs = list(fields.values())
        self.outputs = [about_model, yaml_box, curl_box]

        clip_fields = [fields[name] for name in _CLIP_SIZES]
        fields["model"].input(self._clear_clip_sizes, fields["model"], clip_fields, **IN_BACKGROUND)
        for name, field in fields.items():
            field.change(functools.partial(self._on_field_change, name), field, self.outputs, **IN_BACKGROUND)
        model_and_where = [fields["model"], fields["where"]]
        for field in model_and_where:
            field.change(self._field_updates, model_and_where, self.inputs, **IN_BACKGROUND)

    def show(self) -> list[str]:
        form = self._state.saved.form
        try:
            request = self._state.request()
            lacks_endpoint_id = form.where == "endpoint" and not form.endpoint
            target = {} if lacks_endpoint_id else form.target()
            yaml_text = as_yaml(request, target)
            curl_text = as_curl(request, form.endpoint, self._state.saved.link)
        except JobError as error:
            yaml_text = curl_text = f"# {error_message(error)}"
        model = MODELS[form.model]
        default_job = describe_default_job(model, self._state.saved.kind)
        about_model = html("model", model=model, terms=terms_of(model).summary, default_job=default_job)
        return [about_model, yaml_text, curl_text]

    def save_all(self, *values: Any) -> None:
        """Save the values of all `inputs`, so that the job gets what this window shows, whatever another has saved."""
        self._save(dict(zip(self._fields, values, strict=True)))

    def restore(self) -> list[Any]:
        """Return an update for each of `inputs` that sets it to its saved value."""
        form = self._state.saved.form
        redactor = Redactor()
        updates = []
        for name, update in zip(self._fields, self._field_updates(form.model, form.where), strict=True):
            value = getattr(form, name)
            if isinstance(value, str) and redactor.contains_secret(value):
                value = redactor.text(value)
            updates.append(update | {"value": value})
        return updates

    def choose_kind(self, kind: str) -> list[Any]:
        """Switch to the recommended model for images, videos or edits, unless the model can already learn that kind."""
        with self._state.editing() as saved:
            saved.chosen_kind = kind
            if kind not in MODELS[saved.form.model].kinds:
                sizes = _CLIP_SIZES if kind == "video" else dict.fromkeys(_CLIP_SIZES, "")
                saved.form = saved.form.model_copy(update={"model": RECOMMENDED[kind], **sizes})
        return self.restore()

    def _clear_clip_sizes(self, model_key: str) -> list[Any]:
        """Empty the sizes that were filled in for video, once a model for stills is chosen.

        That model would refuse them, and the user would not see them in the folded section.
        """
        is_video = MODELS[model_key].kind == "video"
        form = self._state.saved.form
        updates = []
        for name, clip_size in _CLIP_SIZES.items():
            should_clear = not is_video and getattr(form, name) == clip_size
            updates.append("" if should_clear else gr.skip())
        return updates

    def _on_field_change(self, name: str, value: Any) -> list[str]:
        self._save({name: value})
        return self.show()

    def _save(self, values: dict[str, Any]) -> None:
        changes = {name: value for name, value in values.items() if value is not None}
        with self._state.editing() as saved:
            saved.chosen_kind = saved.kind  # it stays as it is if the next model can learn it too
            saved.form = SettingsForm.model_validate(saved.form.model_dump() | changes)

    def _field_updates(self, model_key: str | None, where: str | None) -> list[dict[str, Any]]:
        """Show the preset's values as placeholders, and hide the fields that do not apply where the job runs."""
        model = MODELS[model_key or self._state.saved.form.model]
        defaults = {"seed": 42} | preset_defaults(model)
        updates = []
        for name in self._fields:
            changes: dict[str, Any] = {}
            if name in defaults:
                changes["placeholder"] = ", ".join(str(value) for value in as_list(defaults[name]))
            if name in _VISIBLE_ON:
                changes["visible"] = where in _VISIBLE_ON[name]
            updates.append(gr.update(**changes))
        return updates


def _main_fields() -> dict[str, Any]:
    fields: dict[str, Any] = {}
    with gr.Row():
        fields["trigger_word"] = _textbox(
            "Trigger word", "A rare word that you put in prompts to use the LoRA", placeholder="such as ohwx"
        )
        fields["steps"] = _textbox("Steps", "More steps teach more, and cost more")
        fields["max_cost_usd"] = _textbox(
            "Spending cap ($)", "On a rented GPU, the job saves and stops at this cost", placeholder="automatic"
        )
    fields["where"] = gr.Radio(_WHERE_CHOICES, label="Run on")
    with gr.Row():
        fields["endpoint"] = _textbox("Endpoint id", "Or its name. Both are shown by lorapod deploy")
        fields["pod"] = _textbox("GPU", "H100, or H100,A100, or auto for the best cost and time")
        fields["image"] = _textbox(
            "Docker image", "Optional: a lorapod image that you built yourself", placeholder="none is needed"
        )
        fields["store"] = _textbox("Store", "Where results are kept: s3://… or hf://…", placeholder="the default store")
    return fields


def _advanced_fields() -> dict[str, Any]:
    fields: dict[str, Any] = {}
    with gr.Row():
        fields["name"] = _textbox("Name", "Names the job and its LoRA file")
        fields["resolution"] = _textbox("Resolution", "In pixels, such as 512 or 512, 1024")
        fields["num_frames"] = _textbox("Frames from each clip", "For video. Use 1 for still images")
        fields["lora_rank"] = _textbox("Rank", "A higher rank learns more detail")
        fields["learning_rate"] = _textbox("Learning rate", "How much a step changes the LoRA")
        fields["batch_size"] = _textbox("Batch size", "Images or clips in each step")
        fields["seed"] = _textbox("Seed", "Sets the random order and noise")
    fields["sample_prompts"] = _textbox(
        "Preview prompts", "One prompt on each line", lines=2, placeholder="two of your captions"
    )
    fields["validation"] = gr.Checkbox(
        label="Keep some files out of training, and stop early once the LoRA only memorises the others"
    )
    fields["lokr"] = gr.Checkbox(label="Train a LoKr instead of a LoRA. Its file is smaller")
    fields["more"] = _textbox(
        "Other params",
        "Any other params of a request, in YAML. A runpod block also goes here",
        lines=2,
        placeholder="save_every: 100",
    )
    return fields


def _textbox(label: str, info: str, **options: Any) -> gr.Textbox:
    return gr.Textbox(label=label, info=info, min_width=220, interactive=True, **options)


def _code_box(label: str) -> gr.Textbox:
    return gr.Textbox(label=label, lines=4, max_lines=30, buttons=["copy"], elem_classes="code", interactive=False)
