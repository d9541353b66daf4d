# FLUX.1 [dev]. The worker adds the paths and the preview prompts.
job: extension
config:
  name: flux_dev_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: black-forest-labs/FLUX.1-dev
        arch: flux
        is_flux: true
      network:
        type: lora
        linear: 16 # alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1024]
          cache_latents_to_disk: true
      train:
        steps: 2000
        batch_size: 1
        lr: 1.0e-4
        optimizer: adamw
        dtype: bf16
        noise_scheduler: flowmatch
        timestep_type: sigmoid
        cache_text_embeddings: true
        ema_config:
          use_ema: true
          ema_decay: 0.99
      save:
        dtype: float16
        save_every: 250
      sample:
        sampler: flowmatch
        sample_every: 250
        width: 768
        height: 768
        guidance_scale: 4
        sample_steps: 20
        neg: ""
        seed: 42
        walk_seed: true
