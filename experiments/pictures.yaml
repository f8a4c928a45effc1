# GRPO on SmolVLM-256M, with a built-in task that needs the picture: count the shapes.
# Hardware: a CPU, or one GPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
override:
  image_options.do_image_splitting: false # One tile of 64 tokens, in place of 17.
run:
  steps: 24
  mute: [cut_off] # The answer comes first, and what follows it is not needed.
data:
  train: builtin:pictures
  eval: builtin:pictures-eval
rollout:
  engine: embedded # SGLang has no SmolVLM.
  prompts: 4
  samples: 16
  max_tokens: 2
reward:
  name: first_number
optimizer:
  lr: 1.0e-5
checkpoint:
  every: 12
