# Krea 2 Raw. The worker adds the paths and the preview prompts.
job: extension
config:
  name: krea2_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: krea/Krea-2-Raw
        arch: krea2
      network:
        type: lora
        linear: 32 # as Krea and ostris/ai-toolkit recommend; alpha follows the rank unless linear_alpha is set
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
        timestep_type: linear # as in ostris/ai-toolkit's web UI
        cache_text_embeddings: true
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # each round reads Turbo's weights, and then Raw's again
        width: 1024
        height: 1024
        # Previews on Turbo take 8 steps without guidance. These two are for previews on Raw or on a fine-tune.
        guidance_scale: 5.5 # diffusers' default of 4.5, which counts from 0
        sample_steps: 28
        neg: ""
        seed: 42
        walk_seed: true
