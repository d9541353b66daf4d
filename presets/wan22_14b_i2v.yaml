# Wan 2.2 image-to-video, two 14B experts. The worker adds the paths and the preview prompts.
job: extension
config:
  name: wan22_14b_i2v_lora
  process:
    - type: sd_trainer
      model:
        name_or_path: ai-toolkit/Wan2.2-I2V-A14B-Diffusers-bf16
        arch: wan22_14b_i2v
        model_kwargs:
          train_high_noise: true
          train_low_noise: true
      network:
        type: lora
        linear: 32 # alpha follows the rank unless linear_alpha is set
      datasets:
        - folder_path: dataset
          caption_ext: txt
          caption_dropout_rate: 0.05
          # There is no cache_latents_to_disk: ostris/ai-toolkit needs each batch's pixels for its first frames.
          resolution: [632] # the area of 832 x 480, the smaller of the model's two sizes
          num_frames: 33 # two seconds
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
        timestep_type: linear # as in ostris/ai-toolkit's web UI
        cache_text_embeddings: true
        switch_boundary_every: 10
      save:
        dtype: float16
        save_every: 500
      sample:
        sampler: flowmatch
        sample_every: 500 # as often as keeps previews under a tenth of the job
        width: 720
        height: 416
        num_frames: 33
        guidance_scale: 3.5 # as in Wan's own config
        sample_steps: 25
        neg: ""
        seed: 42
        walk_seed: true
        fps: 16
