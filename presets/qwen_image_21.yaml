# Qwen-Image-2.1. With control_path it learns an edit. The worker adds the paths and the preview prompts.
job: extension
config:
  name: qwen_image_21_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: Qwen/Qwen-Image-2.1
        arch: qwen_image_2
      network:
        type: lora
        linear: 32 # as in ostris/ai-toolkit and SimpleTuner; alpha follows the rank unless linear_alpha is set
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
        timestep_type: shift # as in ostris/ai-toolkit
        cache_text_embeddings: true
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 704
        height: 704
        guidance_scale: 1 # no guidance and 40 steps are the stock pipeline's defaults
        sample_steps: 40
        neg: ""
        seed: 42
        walk_seed: true
