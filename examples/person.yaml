# A person, from a zip of phone photos with no captions. See docs/guides/person.md.
model: flux_dev
params:
  name: person
  dataset_path: ./photos.zip
  trigger_word: ohwx
  caption: missing
  sample_prompts:
    - a portrait of [trigger] in a library, by window light
    - "[trigger] walking along a beach in a raincoat"
  max_cost_usd: 5
