# A motion for Wan 2.2, from clips. See docs/guides/motion.md.
model: wan22_14b
params:
  name: motion
  dataset_path: ./clips
  default_caption: the camera circles once around the subject
  num_frames: 33 # clips of 2.1 seconds
  resolution: 480 # an area of 480x480 pixels, which is 640x352 for a 16:9 clip
  sample_prompts:
    - a teapot on a table, the camera circles once around the subject
  max_cost_usd: 10 # the spending cap on RunPod; remove it to train on your own GPU
