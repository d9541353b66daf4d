# Qwen-Image-Edit, one control picture. The worker adds the paths and the preview prompts.
job: extension
config:
  name: qwen_image_edit_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: Qwen/Qwen-Image-Edit
        arch: qwen_image_edit
      network:
        type: lora
        linear: 16 # alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1024]
          cache_latents_to_disk: true
          # control_path: the folder of 'before' pictures, which every job must give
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
        width: 704
        height: 704
        guidance_scale: 3
        sample_steps: 25
        neg: ""
        seed: 42
        walk_seed: true
