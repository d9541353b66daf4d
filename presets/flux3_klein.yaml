# FLUX.3 [klein] base. The worker adds the paths and the preview prompts.
job: extension
config:
  name: flux3_klein_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: black-forest-labs/flux-3-image-klein-base
        arch: flux3
        model_kwargs:
          # As in ostris/ai-toolkit. A control shares the target's positions, so they line up only at one size.
          match_target_res: true
      network:
        type: lora
        linear: 32 # as in diffusers' guide; alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1024]
          cache_latents_to_disk: true
          # control_path: for an edit, up to three folders of 'before' pictures
      train:
        steps: 2000
        batch_size: 1
        lr: 1.0e-4
        optimizer: adamw
        dtype: bf16
        noise_scheduler: flowmatch
        timestep_type: shift # as in ostris/ai-toolkit: the sampler's own shift of 6.93
        cache_text_embeddings: true
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 640
        height: 640
        guidance_scale: 3.5 # the authors' value
        sample_steps: 28 # as in ostris/ai-toolkit; the authors use 50
        neg: ""
        seed: 42
        walk_seed: true
