# Z-Image-Turbo. The worker adds the paths and the preview prompts.
# The rank, the steps and the timestep type are those of ostris/ai-toolkit's web UI.
job: extension
config:
  name: zimage_turbo_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: Tongyi-MAI/Z-Image-Turbo
        arch: zimage:turbo
        # Suspends the step distillation while training, which would otherwise damage it.
        assistant_lora_path: ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors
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
        save_every: 250
      sample:
        sampler: flowmatch
        sample_every: 250
        width: 1024
        height: 1024
        guidance_scale: 1 # no guidance, which diffusers' pipeline calls 0
        sample_steps: 8 # the model was distilled for eight
        neg: ""
        seed: 42
        walk_seed: true
