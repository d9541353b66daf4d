"""The stock diffusers pipelines, as the reference for what a transformer should be given."""

import contextlib
import inspect

import diffusers
import torch


class FixedLevels(diffusers.FlowMatchEulerDiscreteScheduler):
    levels = (0.5,)

    def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, mu=None):
        super().set_timesteps(sigmas=list(self.levels), device=device)


def use_levels(pipeline, *levels, shift=1.0):
    """Make the pipeline visit these noise levels, whatever its number of steps."""
    scheduler = FixedLevels(shift=shift)
    scheduler.levels = levels
    scheduler.set_timesteps()
    pipeline.scheduler = scheduler


def load_pipeline(folder, dtype=torch.float32):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def give_image_positions(pipeline):
    """The edit pipelines leave out mm_token_type_ids, without which image tokens get 1-D positions."""

    def add(encoder, args, kwargs):
        return args, kwargs | {"mm_token_type_ids": (kwargs["input_ids"] == encoder.config.image_token_id).int()}

    return pipeline.text_encoder.register_forward_pre_hook(add, with_kwargs=True)


class _CalledError(Exception):
    pass


def first_call(transformers, run):
    """Return the key of the transformer that `run` calls first, and the call's arguments. The call is not made."""

    def capture(module, args, kwargs):
        name = next(name for name, transformer in transformers.items() if transformer is module)
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        raise _CalledError(name, {key: value for key, value in given.items() if value is not None and value != {}})

    with contextlib.ExitStack() as hooks:
        for transformer in transformers.values():
            hooks.enter_context(transformer.register_forward_pre_hook(capture, with_kwargs=True))
        try:
            run()
        except _CalledError as called:
            return called.args
    raise AssertionError("no transformer was called")
