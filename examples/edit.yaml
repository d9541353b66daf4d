# An edit for Qwen-Image-Edit-2509, from before-and-after pairs. See docs/guides/edit.md.
model: qwen_image_edit_2509
params:
  name: edit
  dataset_path: ./pairs # holds before/ and after/
  default_caption: turn the photo into a pencil sketch
  max_cost_usd: 10 # the spending cap on RunPod; remove it to train on your own GPU
