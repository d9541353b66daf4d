# An edit for FLUX.2 [klein] 4B, from before-and-after pairs. See docs/guides/edit.md.
model: flux2_klein_4b
params:
  name: edit
  dataset_path: ./pairs # holds before/ and after/
  default_caption: turn the photo into a pencil sketch
  max_cost_usd: 10 # the spending cap on RunPod; remove it to train on your own GPU
