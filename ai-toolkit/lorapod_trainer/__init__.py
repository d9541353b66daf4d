"""lorapod's trainer, on diffusers and peft. The only package that imports torch."""
