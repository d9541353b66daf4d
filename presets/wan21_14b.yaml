# Wan 2.1 text-to-video, 14B. The worker adds the paths and the preview prompts.
job: extension
config:
  name: wan21_14b_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: Wan-AI/Wan2.1-T2V-14B-Diffusers
        arch: wan21
      network:
        type: lora
        linear: 32 # alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          resolution: [632]
          cache_latents_to_disk: true
          num_frames: 1 # stills; raise it to train on clips
          shrink_video_to_frames: false # frames are taken by time, so motion keeps its speed
          fps: 16
      train:
        steps: 2000
        batch_size: 1
        lr: 1.0e-4
        optimizer: adamw
        optimizer_params:
          weight_decay: 1.0e-4
        dtype: bf16
        noise_scheduler: flowmatch
        timestep_type: sigmoid
        cache_text_embeddings: true
        ema_config:
          use_ema: true
          ema_decay: 0.99
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 624
        height: 352
        guidance_scale: 5
        sample_steps: 30
        neg: ""
        seed: 42
        walk_seed: true
        fps: 16
