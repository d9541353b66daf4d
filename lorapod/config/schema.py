"""The job-file keys that lorapod's trainer reads, with their defaults and descriptions.

The format and its defaults are those of ostris/ai-toolkit. Any other key is kept as an extra, and `supported_keys`
decides whether to ignore or refuse it. `python -m tools.docs` writes docs/job-file-reference.md from this module.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from lorapod.core import validation
from lorapod.core.hub_files import without_hub_address
from lorapod.core.typed_values import without_quotes
from lorapod.core.validation import Count, CountFromZero, Fraction, Number, PathText, Positive, Text
from lorapod.models import MODELS

SQUARE_FACTOR = -1  # the `lokr_factor` that cuts each layer near the square root of its width
_DTYPE_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_OPTIMIZER_ALIASES = {"prodigyopt": "prodigy"}  # the name that ostris/ai-toolkit's web UI writes
_QTYPE_ALIASES = {"convrot8": "int8"}  # ostris/ai-toolkit's int8 that rotates the weights first


def _false_to_empty_text(value: object) -> object:
    return "" if value is False else value


def _bool_to_section(value: object) -> object:
    """Read `true` as a section with all its defaults, and `false` as no section."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def _check_factor(factor: int) -> int:
    if factor < 1 and factor != SQUARE_FACTOR:
        raise ValueError("must be -1, or a whole number above 0")
    return factor


Choice = Annotated[str, AfterValidator(str.lower)]
Dtype = Annotated[Choice, AfterValidator(lambda name: _DTYPE_ALIASES.get(name, name))]
Optimizer = Annotated[Choice, AfterValidator(lambda name: _OPTIMIZER_ALIASES.get(name, name))]
QtypeAlias = AfterValidator(lambda name: _QTYPE_ALIASES.get(name, name))
DeviceName = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d{1,3})?)$")]
NegativePrompt = Annotated[Text, BeforeValidator(_false_to_empty_text)]
NonNegative = Annotated[Number, Field(ge=0)]
FractionBelowOne = Annotated[Fraction, Field(lt=1)]
# ostris/ai-toolkit's web UI writes "" for a path that is not set.
OptionalPath = Annotated[PathText | None, BeforeValidator(lambda path: path or None)]
WeightsPath = Annotated[PathText, AfterValidator(without_hub_address)]
OptionalWeights = Annotated[WeightsPath | None, BeforeValidator(lambda path: path or None)]
ControlPaths = Annotated[
    list[OptionalPath], Field(max_length=validation.MAX_CONTROLS), BeforeValidator(validation.as_list)
]
LoraPaths = Annotated[list[OptionalPath], Field(max_length=2), BeforeValidator(validation.as_list)]
Arguments = Annotated[dict[str, Any], AfterValidator(without_quotes)]
LayerNames = Annotated[list[Text], Field(max_length=2000)]
Accumulation = Annotated[Count, Field(le=1024)]
Factor = Annotated[int, Field(le=1024), AfterValidator(_check_factor)]


def _key(default: object, description: str) -> Any:
    """Declare a key of ostris/ai-toolkit's format."""
    return Field(default=default, description=description)


def _added_key(default: object, description: str) -> Any:
    """Declare a key that lorapod adds to the format."""
    return Field(default=default, description=f"{description} (lorapod only)")


class Section(validation.NullIsUnset, BaseModel):  # naming BaseModel tells ruff that list defaults are copied
    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True, protected_namespaces=())


class LayerFilter(Section):
    only_if_contains: LayerNames = _key(
        [], "Train only the layers whose name, `transformer.<module>`, contains one of these strings."
    )
    ignore_if_contains: LayerNames = _key([], "Do not train the layers whose name contains one of these strings.")

    def admits(self, layer: str) -> bool:
        """Return whether this layer gets a LoRA."""
        name = f"transformer.{layer}"
        is_included = not self.only_if_contains or any(part in name for part in self.only_if_contains)
        is_excluded = any(part in name for part in self.ignore_if_contains)
        return is_included and not is_excluded


class NetworkConfig(Section):
    type: Choice = _key("lora", "The kind of adapter: a LoRA, or a [LoKr](training-advice.md#lora-or-lokr).")
    linear: validation.Rank = _key(4, "The LoRA's rank.")
    rank: validation.Rank | None = _key(None, "Another name for `linear`. It wins if both are set.")
    linear_alpha: Positive | None = _key(None, "The LoRA trains at a scale of alpha / rank. By default it is the rank.")
    alpha: Positive | None = _key(None, "Another name for `linear_alpha`, which wins if both are set.")
    dropout: FractionBelowOne = _key(0, "The dropout rate of the activations between a LoRA's two matrices.")
    lokr_factor: Factor = _key(
        SQUARE_FACTOR,
        "For LoKr: the number of groups that a layer's width is cut into. Fewer groups learn more, and make a larger "
        "file. -1 takes about the square root of the width, which makes the smallest file.",
    )
    lokr_full_rank: bool = _key(
        True, "For LoKr: train both matrices whole, and ignore the rank and alpha. With `false`, w2 has the job's rank."
    )
    network_kwargs: LayerFilter = LayerFilter()
    pretrained_lora_path: LoraPaths = _key(
        [],
        "A LoRA or LoKr to [start from](job-file.md#starting-from-a-lora). "
        "For Wan 2.2, lorapod also takes a list of two files, high noise first.",
    )

    @property
    def lora_rank(self) -> int:
        return self.rank or self.linear

    @property
    def lora_alpha(self) -> float:
        return self.linear_alpha or self.alpha or self.lora_rank

    @property
    def is_lokr(self) -> bool:
        return self.type == "lokr"

    @property
    def has_rank(self) -> bool:
        """Whether the rank and alpha count."""
        return not (self.is_lokr and self.lokr_full_rank)

    @property
    def lora_dropout(self) -> float:
        """The dropout rate that is applied. A LoKr has none."""
        return 0 if self.is_lokr else self.dropout


class SaveConfig(Section):
    dtype: Dtype = _key("fp16", "The precision of the saved LoRA. `float16` and the like work too.")
    save_every: CountFromZero = _key(
        1000, "The number of steps between saves. With 0, only `save_every_seconds` applies."
    )
    max_step_saves_to_keep: CountFromZero | None = _key(
        None,
        "Keep only this many of the newest periodic LoRAs. 0 keeps every save. By default, the LoRA of each periodic "
        "or previewed step is kept.",
    )
    save_every_seconds: Annotated[Positive, Field(le=600)] = _added_key(
        600, "The longest time between two checkpoints. It can be at most 600."
    )
    save_early: bool = _added_key(False, "Also save after the first update, so that a worker can time an upload.")
    push_to_hub: bool = _key(False, "Push the LoRA, previews and a model card to the Hugging Face Hub.")
    hf_repo_id: Text = _key("", "The repo to push to, as `owner/repo`.")
    hf_private: bool = _key(True, "Create that repo as private, and refuse one that is public.")


class DatasetConfig(Section):
    folder_path: PathText = Field(description="The folder of images or clips.")
    caption_ext: Text = _key("txt", "The extension of the caption files to look for first.")
    default_caption: Text = _key("", "The caption of items that have none.")
    trigger_word: Text | None = _key(None, "This dataset's own trigger word, or `\"\"` for none. Default: the job's.")
    caption_dropout_rate: Fraction = _key(0, "The share of uses in which an item's caption is only the trigger word.")
    shuffle_tokens: bool = _key(False, "Shuffle the comma-separated parts of each caption.")
    token_dropout_rate: Fraction = _key(0, "The chance that each comma-separated part of a caption is left out.")
    keep_tokens: CountFromZero = _key(0, "How many of a caption's first parts are never shuffled or left out.")
    resolution: validation.Resolutions = _key([512], "One resolution or a list. Each item is trained at each of them.")
    num_repeats: Annotated[Count, Field(le=10_000)] = _key(1, "How many times each item is trained in an epoch.")
    flip_x: bool = _key(False, "Also train on each item mirrored left to right.")
    flip_y: bool = _key(False, "Also train on each item mirrored top to bottom.")
    control_path: ControlPaths = _key(
        [], 'For edit models: the folder of control ("before") images, or a list of folders.'
    )
    control_path_1: OptionalPath = _key(None, "The first control folder. The numbered keys win over `control_path`.")
    control_path_2: OptionalPath = _key(None, "The second control folder.")
    control_path_3: OptionalPath = _key(None, "The third control folder.")
    num_frames: validation.Frames = _key(1, "For Wan: the number of frames from each clip. 1 trains on images only.")
    shrink_video_to_frames: bool = _key(
        True, "Spread the frames over the whole clip. With `false`, take them at `fps`, scene by scene."
    )
    fps: validation.Fps = _key(24, "The rate at which frames are taken when `shrink_video_to_frames` is `false`.")
    cut_videos: bool = _added_key(
        True, "Cut a long video [into clips](datasets.md#long-videos). With `false`, only its start is trained."
    )
    max_clips_per_video: Count = _added_key(300, "The most clips that one video gives. They are spread over all of it.")
    network_weight: Number = _key(1, "The LoRA's strength while it trains on this dataset.")
    is_reg: bool = _key(False, "Use this dataset for regularisation: it shows what should stay as it is.")
    mask_path: OptionalPath = _key(None, "The folder of masks. White areas are learned, and black areas are not.")
    alpha_mask: bool = _key(False, "Use each image's alpha channel as its mask.")
    invert_mask: bool = _key(False, "Swap black and white in the masks.")
    mask_min_value: Fraction = _key(0, "The loss weight of a mask's black areas.")
    skip_bad_files: bool = _added_key(False, "Leave out files that cannot be read, instead of failing.")
    manifest: OptionalPath = _added_key(None, "Set by the worker: its list of checked items, to avoid a second scan.")
    subset: CountFromZero | None = _added_key(
        None, "Set by the worker: which one of the folder's subsets this is, such as kohya's img/ or reg/."
    )

    @property
    def control_folders(self) -> list[str]:
        numbered = [path for path in (self.control_path_1, self.control_path_2, self.control_path_3) if path]
        return numbered or [path for path in self.control_path if path]


class EmaConfig(Section):
    use_ema: bool = _key(False, "Save an exponential moving average (EMA) of the LoRA's weights.")
    ema_decay: FractionBelowOne = _key(0.999, "The decay of that average. A higher value averages over more steps.")


class TrainConfig(Section):
    steps: Count = _key(1000, "The total number of training steps.")
    batch_size: validation.BatchSize = _key(1, "The number of items in a batch, counted over all GPUs.")
    lr: Positive = _key(1e-6, "The learning rate.")
    dtype: Dtype = _key("fp32", "The precision of training.")
    max_grad_norm: NonNegative = _key(1, "Gradients are clipped to this norm. 0 turns clipping off.")
    gradient_checkpointing: bool | None = _key(None, "Recompute activations to save VRAM. Automatic if not set.")
    optimizer: Optimizer = _key(
        "adamw", "The optimiser. Adam's epsilon is 1e-6. With `prodigy` (or `prodigyopt`), an `lr` under 0.1 becomes 1."
    )
    optimizer_params: Arguments = _key({}, "More arguments for the optimiser, such as `weight_decay`.")
    lr_scheduler: Choice = _key("constant", "How the learning rate changes during training.")
    lr_scheduler_params: Arguments = _key(
        {}, "The arguments of torch's scheduler. `constant_with_warmup` takes `num_warmup_steps` (default 1000)."
    )
    gradient_accumulation: Accumulation = _key(1, "The number of batches in one step. Their gradients are summed.")
    gradient_accumulation_steps: Accumulation = _key(
        1, "The number of steps in one update. Set either this or `gradient_accumulation`."
    )
    timestep_type: Choice = _key("sigmoid", "The distribution of noise levels. `weighted` also weights their losses.")
    linear_timesteps: bool = _key(
        False, "Sample noise levels evenly, and give the middle ones more weight. `timestep_type: weighted` wins."
    )
    content_or_style: Choice = _key("balanced", "`content` favours high noise levels, and `style` favours low ones.")
    loss_type: Choice = _key("mse", "The loss: mean squared error or mean absolute error.")
    reg_weight: Positive = _key(1, "The loss of a dataset with `is_reg` is multiplied by this.")
    diff_output_preservation: bool = _key(False, "Keep the output for prompts without the trigger word as it was.")
    diff_output_preservation_multiplier: NonNegative = _key(1, "The weight of the output preservation loss.")
    diff_output_preservation_class: Text = _key(
        "", 'The word that replaces the trigger word for output preservation, such as "person".'
    )
    cfg_scale: Number = _key(1, "For FLUX.1 [dev]: the guidance value that the model gets during training.")
    switch_boundary_every: Count = _key(1, "For Wan 2.2: how many batches one expert trains before the other's turn.")
    ema_config: EmaConfig = EmaConfig()
    cache_text_embeddings: bool = _key(False, "It matters only with `unload_text_encoder`, as text is always cached.")
    unload_text_encoder: bool = _key(
        False, "Discard the captions and train only the trigger word, unless `cache_text_embeddings` is `true`."
    )
    skip_first_sample: bool = _key(False, "Do not generate previews before training.")
    force_first_sample: bool = _key(False, "Also generate previews when a job resumes.")
    disable_sampling: bool = _key(False, "Do not generate any previews.")

    @model_validator(mode="after")
    def _check_one_kind_of_accumulation(self) -> "TrainConfig":
        if self.gradient_accumulation > 1 and self.gradient_accumulation_steps > 1:
            raise ValueError("sets both gradient_accumulation and gradient_accumulation_steps: keep one")
        return self

    @property
    def discards_captions(self) -> bool:
        return self.unload_text_encoder and not self.cache_text_embeddings


class ModelOptions(Section):
    train_high_noise: bool = _key(True, "For Wan 2.2: train the high-noise expert.")
    train_low_noise: bool = _key(True, "For Wan 2.2: train the low-noise expert.")
    match_target_res: bool = _key(
        False, "Scale control images to their target's area. On for FLUX.3 and Qwen-Image-2.1."
    )


def _with_defaults_of_arch(options: ModelOptions, info: ValidationInfo) -> ModelOptions:
    """Switch `match_target_res` on if it is left out, and the architecture has it on by default."""
    is_on = any(model.matches_target_by_default for model in MODELS.values() if model.arch == info.data.get("arch"))
    if is_on and "match_target_res" not in options.model_fields_set:
        return options.model_copy(update={"match_target_res": True})
    return options


class ModelConfig(Section):
    name_or_path: WeightsPath = Field(
        description="The base model: a Hub repo, a diffusers folder, or one `.safetensors` file's path or link."
    )
    low_noise_name_or_path: OptionalWeights = _added_key(
        None, "For Wan 2.2: the low-noise expert's weights. `name_or_path` then gives the high-noise expert."
    )
    arch: str | None = _key(None, "The model, as `<arch>` or `<arch>:<variant>`. Required unless `is_flux` is `true`.")
    is_flux: bool = _key(False, "The same as `arch: flux`.")
    assistant_lora_path: OptionalPath = _key(None, "A training adapter, such as FLUX.1 [schnell]'s. It is not saved.")
    extras_name_or_path: OptionalWeights = _key(None, "A repo or folder for every component except the transformer.")
    distilled_name_or_path: OptionalWeights = _added_key(
        None, "For Krea 2: the repo, folder or file of the Turbo to preview on. A fine-tune has none by default."
    )
    model_paths: dict[str, PathText] = _key({}, "A folder for each component, such as `vae`. The worker fills it in.")
    model_kwargs: Annotated[ModelOptions, AfterValidator(_with_defaults_of_arch)] = Field(
        default=ModelOptions(), validate_default=True
    )
    quantize: bool | None = _key(None, "Quantise the transformer's frozen weights. Automatic if not set.")
    qtype: Annotated[OptionalPath, QtypeAlias] = _key(
        None, "The quantisation format, as `<type>` or `<type>|<recovery adapter>`."
    )
    quantize_te: bool | None = _key(None, "Quantise the text encoder. Automatic if not set.")
    qtype_te: Annotated[Choice | None, QtypeAlias] = _key(None, "The text encoder's quantisation format.")
    low_vram: bool | None = _key(None, "For Wan 2.2: keep the idle expert in RAM. Automatic if not set.")
    layer_offloading: bool | None = _key(None, "Keep blocks in RAM until they are needed. Automatic if not set.")
    layer_offloading_transformer_percent: Fraction = _key(
        1, "The share of blocks to offload, from 0 to 1. It counts only with `layer_offloading: true`."
    )
    compile: bool | None = _key(None, "Compile the blocks with `torch.compile`. Automatic if not set.")
    cuda_graphs: bool | None = _added_key(None, "Replay each pass as a CUDA graph. Automatic if not set.")
    shard: bool | None = _added_key(None, "Spread the frozen weights over all GPUs. Automatic if not set.")
    quantized_matmul: bool | None = _added_key(None, "Use true 8-bit matrix products. Automatic if not set.")


class SampleItem(Section):
    prompt: Text = Field(description="The prompt. `[trigger]` becomes the trigger word.")
    literal: bool = _added_key(False, "Do not read flags such as `--w 512` from the prompt.")
    subject: bool | None = _added_key(
        None,
        "Whether the prompt asks for your subject. If so it is scored for likeness, and otherwise for drift. By "
        "default it does if it has the trigger word, or if the job has none.",
    )
    neg: NegativePrompt | None = _key(None, "This preview's negative prompt.")
    width: validation.Side | None = _key(None, "This preview's width.")
    height: validation.Side | None = _key(None, "This preview's height.")
    seed: validation.Seed | None = _key(None, "This preview's seed.")
    guidance_scale: Number | None = _key(None, "This preview's guidance scale.")
    sample_steps: validation.SampleSteps | None = _key(None, "This preview's number of denoising steps.")
    num_frames: validation.Frames | None = _key(None, "This preview's number of frames.")
    fps: validation.Fps | None = _key(None, "This preview's frame rate.")
    network_multiplier: Number | None = _key(None, "The LoRA's strength in this preview.")
    ctrl_img: OptionalPath = _key(None, "The image that an edit model edits, or that a video starts from.")
    ctrl_img_1: OptionalPath = _key(None, "Another name for `ctrl_img`. It wins if both are set.")
    ctrl_img_2: OptionalPath = _key(None, "The second control image.")
    ctrl_img_3: OptionalPath = _key(None, "The third control image.")

    @property
    def control_files(self) -> list[str]:
        first = self.ctrl_img_1 or self.ctrl_img
        return [path for path in (first, self.ctrl_img_2, self.ctrl_img_3) if path]


class SampleConfig(Section):
    sample_every: CountFromZero = _key(100, "The number of steps between previews. 0 turns periodic previews off.")
    sample_start_step: CountFromZero = _key(0, "Periodic previews begin at this step.")
    width: validation.Side = _key(512, "The previews' width in pixels.")
    height: validation.Side = _key(512, "The previews' height in pixels.")
    neg: NegativePrompt = _key("", "The negative prompt.")
    seed: validation.Seed = _key(0, "The seed of the previews' noise.")
    walk_seed: bool = _key(False, "Add 1 to the seed for each further prompt.")
    guidance_scale: Number = _key(7, "The guidance scale.")
    sample_steps: validation.SampleSteps = _key(20, "The number of denoising steps.")
    distilled: bool = _added_key(
        True,
        "For Krea 2: preview on Turbo, in 8 steps without guidance. `false` previews on the model that is trained, "
        "with `guidance_scale` and `sample_steps`.",
    )
    num_frames: validation.Frames = _key(1, "For Wan: the number of frames in a preview.")
    fps: validation.Fps = _key(16, "The frame rate of a preview clip.")
    network_multiplier: Number = _key(1, "The LoRA's strength in previews.")
    format: Choice = _key("jpg", "The file format of preview images.")
    score: bool = _added_key(True, "[Score](quality.md#scores) each round of previews, and recommend a save.")
    score_model: OptionalWeights = _added_key(
        None, "The repo or folder of the DINOv2 model that scores. By default it is the worker's `LORAPOD_SCORE_MODEL`."
    )
    prompts: Annotated[list[Text], Field(max_length=validation.MAX_PROMPTS)] = _key(
        [], "The preview prompts. Each may end in flags such as `--w 512`."
    )
    samples: Annotated[list[SampleItem], Field(max_length=validation.MAX_PROMPTS)] | None = _key(
        None, "Previews with settings of their own. This wins over `prompts`."
    )

    @property
    def items(self) -> list[SampleItem]:
        if self.samples is not None:
            return self.samples
        return [SampleItem(prompt=prompt) for prompt in self.prompts]


class LoggingConfig(Section):
    log_every: CountFromZero = _key(100, "The number of steps between progress lines in the log. 0 turns them off.")
    use_wandb: bool | None = _key(None, "Track the job in Weights & Biases. A key in your shell does not turn it on.")
    project_name: Text = _key("lorapod", "The W&B project. If this key is not set, `WANDB_PROJECT` comes first.")
    run_name: Text = _key("", "The name of the W&B run. By default it is the job's name.")


class ValidationConfig(Section):
    holdout: validation.Holdout | None = _key(
        None, "The items to keep out of training: a count, or a share of at most 0.5. By default 15%, from 1 to 12."
    )
    every: Count = _key(100, "The number of steps between validations.")
    patience: CountFromZero = _key(
        5, "The job may stop after this many validations without a new lowest loss. 0 never stops."
    )


class ProcessConfig(Section):
    """One entry of `config.process`, which describes one training job."""

    type: str = _key("sd_trainer", "The kind of process. Every accepted value trains in the same way.")
    training_folder: PathText = _key("output", "The trainer writes to `<training_folder>/<name>/`.")
    device: DeviceName | None = _key(
        None, "`cuda`, `cuda:N` or `cpu`. By default it is the GPU, or else the CPU with a warning."
    )
    trigger_word: Text = _key("", "The word that is put in front of each caption that lacks it.")
    training_seed: validation.Seed | None = _key(None, "The seed. By default it is the `SEED` variable, or else 42.")
    network: NetworkConfig = NetworkConfig()
    save: SaveConfig = SaveConfig()
    datasets: Annotated[list[DatasetConfig], Field(min_length=1, max_length=1000)] = Field(
        description="One or more datasets."
    )
    train: TrainConfig = TrainConfig()
    model: ModelConfig
    sample: SampleConfig = SampleConfig()
    logging: LoggingConfig = LoggingConfig()
    log_dir: OptionalPath = _key(None, "The folder for TensorBoard logs. Setting it turns TensorBoard on.")
    validation: Annotated[ValidationConfig | None, BeforeValidator(_bool_to_section)] = _added_key(
        None, "`true`, or the keys under `validation`. It returns the best checkpoint and stops early."
    )
    num_processes: Annotated[Count, Field(le=64)] | None = _added_key(
        None, "The number of training processes, one for each GPU. Automatic if not set."
    )
    fingerprint: dict[str, Any] = _added_key({}, "Set by the worker: what identifies the job when it resumes.")
    seconds_left: Number | None = _added_key(
        None, "Set by the worker: the time until its deadline. Compiling is used only if it pays off by then."
    )

    def trigger_of(self, dataset: DatasetConfig) -> str:
        """Return the trigger word of a dataset's captions. A regularisation dataset has none."""
        if dataset.is_reg:
            return ""
        return self.trigger_word if dataset.trigger_word is None else dataset.trigger_word

    @property
    def trigger_words(self) -> list[str]:
        """The words that the LoRA learns, in the order of their datasets."""
        return [word for word in dict.fromkeys(map(self.trigger_of, self.datasets)) if word]

    @property
    def prompt_trigger(self) -> str:
        """The word that [trigger] stands for in a prompt: the job's, or else that of its first concept."""
        return self.trigger_word or next(iter(self.trigger_words), "")


class JobFile(Section):
    name: str
    processes: list[ProcessConfig]
    meta: dict[str, Any] = {}
