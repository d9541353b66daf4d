# A person, from a zip of phone photos with no captions. See docs/guides/person.md.
model: zimage_turbo
params:
  name: person
  dataset_path: ./photos.zip
  trigger_word: ohwx
  caption: missing # generate a caption for each photo that has none
  sample_prompts:
    - a portrait of [trigger] in a library, by window light
    - "[trigger] walking along a beach in a raincoat"
  max_cost_usd: 5 # the spending cap on RunPod; remove it to train on your own GPU
