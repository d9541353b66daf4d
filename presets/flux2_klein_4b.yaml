# FLUX.2 [klein] base 4B, for images or for edits. The worker adds the paths and the preview prompts.
job: extension
config:
  name: flux2_klein_4b_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: black-forest-labs/FLUX.2-klein-base-4B
        arch: flux2_klein_4b
      network:
        type: lora
        linear: 32 # as in ostris/ai-toolkit and musubi-tuner; alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [512, 768, 1024]
          cache_latents_to_disk: true
          # control_path: the folder of 'before' pictures, to learn an edit
      train:
        steps: 3000 # as in ostris/ai-toolkit
        batch_size: 1
        lr: 1.0e-4
        optimizer: adamw
        dtype: bf16
        noise_scheduler: flowmatch
        timestep_type: weighted # as in ostris/ai-toolkit
        cache_text_embeddings: true
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 640
        height: 640
        guidance_scale: 4 # the stock pipeline's
        sample_steps: 30 # the stock pipeline's 50 would make previews more than a tenth of the job
        neg: ""
        seed: 42
        walk_seed: true
