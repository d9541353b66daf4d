"""The keys of a job file's process block that our trainer honours, with the format's own defaults.

The format is that of ostris/ai-toolkit. Other keys are kept as extras, for `support` to judge.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lorapod.core import validation
from lorapod.core.validation import Count, CountFromZero, Fraction, Number, PathText, Positive, Text

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
Choice = Annotated[str, AfterValidator(str.lower)]
Dtype = Annotated[Choice, AfterValidator(lambda name: _DTYPES.get(name, name))]
Optimizer = Annotated[Choice, AfterValidator(lambda name: "prodigy" if name == "prodigyopt" else name)]  # the web UI's
# The format's web UI writes "" for a path that is not set.
OptionalPath = Annotated[PathText | None, BeforeValidator(lambda path: path or None)]
Negative = Annotated[Text, BeforeValidator(lambda text: "" if text is False else text)]


def _switch(value: object) -> object:
    """`true` takes a section's defaults."""
    return ({} if value else None) if isinstance(value, bool) else value


class Section(validation.NullIsUnset, BaseModel):  # naming BaseModel tells ruff that list defaults are copied
    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True, protected_namespaces=())


class LayerFilter(Section):
    only_if_contains: list[str] = []
    ignore_if_contains: list[str] = []

    def admits(self, layer: str) -> bool:
        name = f"transformer.{layer}"
        wanted = not self.only_if_contains or any(part in name for part in self.only_if_contains)
        return wanted and not any(part in name for part in self.ignore_if_contains)


class NetworkConfig(Section):
    linear: validation.Rank = 4
    rank: validation.Rank | None = None
    linear_alpha: Positive | None = None
    alpha: Positive | None = None
    dropout: Annotated[Fraction, Field(lt=1)] = 0
    network_kwargs: LayerFilter = LayerFilter()
    # A list is ours: Wan 2.2's two files, high noise first.
    pretrained_lora_path: Annotated[list[OptionalPath], Field(max_length=2), BeforeValidator(validation.as_list)] = []

    @property
    def lora_rank(self) -> int:
        return self.rank or self.linear

    @property
    def lora_alpha(self) -> float:
        return self.linear_alpha or self.alpha or self.lora_rank


class SaveConfig(Section):
    dtype: Dtype = "fp16"
    save_every: CountFromZero = 1000
    max_step_saves_to_keep: CountFromZero = 5
    save_every_seconds: Annotated[Positive, Field(le=600)] = 600  # ours
    save_early: bool = False  # ours: also after a run's first update, so that a worker can time a save and its upload
    push_to_hub: bool = False
    hf_repo_id: Text = ""
    hf_private: bool = True


class DatasetConfig(Section):
    folder_path: PathText
    caption_ext: Text = "txt"
    default_caption: Text = ""
    caption_dropout_rate: Fraction = 0
    shuffle_tokens: bool = False
    token_dropout_rate: Fraction = 0
    resolution: validation.Resolutions = [512]
    num_repeats: Annotated[Count, Field(le=10_000)] = 1
    flip_x: bool = False
    flip_y: bool = False
    control_path: Annotated[list[OptionalPath], BeforeValidator(validation.as_list)] = []
    control_path_1: OptionalPath = None
    control_path_2: OptionalPath = None
    control_path_3: OptionalPath = None
    num_frames: validation.Frames = 1
    shrink_video_to_frames: bool = True
    fps: Positive = 24
    network_weight: Number = 1
    is_reg: bool = False
    mask_path: OptionalPath = None
    alpha_mask: bool = False
    invert_mask: bool = False
    mask_min_value: Fraction = 0
    skip_bad_files: bool = False  # ours
    manifest: OptionalPath = None  # ours: the items as the worker checked them, in place of a second scan

    @property
    def control_folders(self) -> list[str]:
        numbered = [path for path in (self.control_path_1, self.control_path_2, self.control_path_3) if path]
        return numbered or [path for path in self.control_path if path]


class EmaConfig(Section):
    use_ema: bool = False
    ema_decay: Annotated[Fraction, Field(lt=1)] = 0.999


class TrainConfig(Section):
    steps: Count = 1000
    batch_size: validation.BatchSize = 1
    lr: Positive = 1e-6
    dtype: Dtype = "fp32"
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1
    gradient_checkpointing: bool | None = None  # None leaves a key to the planner
    optimizer: Optimizer = "adamw"
    optimizer_params: dict[str, Any] = {}
    lr_scheduler: Choice = "constant"
    lr_scheduler_params: dict[str, Any] = {}
    gradient_accumulation: Count = 1
    gradient_accumulation_steps: Count = 1
    timestep_type: Choice = "sigmoid"
    linear_timesteps: bool = False
    content_or_style: Choice = "balanced"
    loss_type: Choice = "mse"
    reg_weight: Positive = 1
    diff_output_preservation: bool = False
    diff_output_preservation_multiplier: Annotated[Number, Field(ge=0)] = 1
    diff_output_preservation_class: Text = ""
    cfg_scale: Number = 1
    switch_boundary_every: Count = 1
    ema_config: EmaConfig = EmaConfig()
    cache_text_embeddings: bool = False
    unload_text_encoder: bool = False
    skip_first_sample: bool = False
    force_first_sample: bool = False
    disable_sampling: bool = False

    @model_validator(mode="after")
    def _one_kind_of_accumulation(self) -> "TrainConfig":
        if self.gradient_accumulation > 1 and self.gradient_accumulation_steps > 1:
            raise ValueError("sets both gradient_accumulation and gradient_accumulation_steps: keep one")
        return self

    @property
    def discards_captions(self) -> bool:
        return self.unload_text_encoder and not self.cache_text_embeddings


class ModelOptions(Section):
    train_high_noise: bool = True
    train_low_noise: bool = True
    match_target_res: bool = False


class ModelConfig(Section):
    name_or_path: PathText
    arch: Annotated[str, AfterValidator(lambda arch: arch.split(":")[0])] | None = None
    is_flux: bool = False
    assistant_lora_path: OptionalPath = None
    extras_name_or_path: OptionalPath = None
    model_paths: dict[str, PathText] = {}  # component -> folder, which the worker fills in
    model_kwargs: ModelOptions = ModelOptions()
    quantize: bool | None = None
    qtype: OptionalPath = None  # "<type>", or "<type>|<recovery adapter>"
    quantize_te: bool | None = None
    qtype_te: Choice | None = None
    low_vram: bool | None = None
    layer_offloading: bool | None = None
    layer_offloading_transformer_percent: validation.Fraction = 1
    compile: bool | None = None
    cuda_graphs: bool | None = None  # ours
    shard: bool | None = None  # ours
    quantized_matmul: bool | None = None  # ours


class SampleItem(Section):
    prompt: Text
    literal: bool = False  # ours: no "--w 512" flags are read from the prompt
    neg: Negative | None = None
    width: validation.Side | None = None
    height: validation.Side | None = None
    seed: validation.Seed | None = None
    guidance_scale: Number | None = None
    sample_steps: Count | None = None
    num_frames: validation.Frames | None = None
    fps: Positive | None = None
    network_multiplier: Number | None = None
    ctrl_img: OptionalPath = None
    ctrl_img_1: OptionalPath = None
    ctrl_img_2: OptionalPath = None
    ctrl_img_3: OptionalPath = None

    @property
    def control_files(self) -> list[str]:
        return [path for path in (self.ctrl_img_1 or self.ctrl_img, self.ctrl_img_2, self.ctrl_img_3) if path]


class SampleConfig(Section):
    sample_every: CountFromZero = 100
    sample_start_step: CountFromZero = 0
    width: validation.Side = 512
    height: validation.Side = 512
    neg: Negative = ""
    seed: validation.Seed = 0
    walk_seed: bool = False
    guidance_scale: Number = 7
    sample_steps: Count = 20
    num_frames: validation.Frames = 1
    fps: Positive = 16
    network_multiplier: Number = 1
    format: Choice = "jpg"
    prompts: list[Text] = []
    samples: list[SampleItem] | None = None

    @property
    def items(self) -> list[SampleItem]:
        return self.samples if self.samples is not None else [SampleItem(prompt=p) for p in self.prompts]


class LoggingConfig(Section):
    log_every: CountFromZero = 100
    use_wandb: bool | None = None  # None: if WANDB_API_KEY is set
    project_name: Text = "lorapod"
    run_name: Text = ""  # the job's name, if empty


class ValidationConfig(Section):
    holdout: validation.Holdout | None = None
    every: Count = 100
    patience: CountFromZero = 5  # 0 never stops


class ProcessConfig(Section):
    type: str = "sd_trainer"
    training_folder: PathText = "output"
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d{1,3})?)$")] | None = None
    trigger_word: Text = ""
    training_seed: validation.Seed | None = None
    network: NetworkConfig = NetworkConfig()
    save: SaveConfig = SaveConfig()
    datasets: Annotated[list[DatasetConfig], Field(min_length=1)]
    train: TrainConfig = TrainConfig()
    model: ModelConfig
    sample: SampleConfig = SampleConfig()
    logging: LoggingConfig = LoggingConfig()
    log_dir: OptionalPath = None  # TensorBoard's
    validation: Annotated[ValidationConfig | None, BeforeValidator(_switch)] = None  # ours
    num_processes: Annotated[Count, Field(le=64)] | None = None  # ours
    fingerprint: dict[str, Any] = {}  # ours: as the worker took it
    seconds_left: Number | None = None  # ours: until the worker's deadline, which a compile must pay back within


class JobFile(Section):
    name: str
    processes: list[ProcessConfig]
    meta: dict[str, Any] = {}
