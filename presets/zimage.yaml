# Z-Image. The worker adds the paths and the preview prompts.
# The rank, the steps, the timestep type and the previews' guidance and steps are those of ostris/ai-toolkit's web UI.
job: extension
config:
  name: zimage_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: Tongyi-MAI/Z-Image
        arch: zimage:base
      network:
        type: lora
        linear: 32 # alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1024]
          cache_latents_to_disk: true
      train:
        steps: 3000
        batch_size: 1
        lr: 1.0e-4
        optimizer: adamw
        dtype: bf16
        noise_scheduler: flowmatch
        timestep_type: weighted
        cache_text_embeddings: true
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 608
        height: 608
        guidance_scale: 4 # ordinary CFG, which diffusers' pipeline calls 3
        sample_steps: 30
        neg: ""
        seed: 42
        walk_seed: true
