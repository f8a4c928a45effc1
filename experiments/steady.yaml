# The lookup task with a larger batch and a falling learning rate, so that runs end alike. `make run` uses it.
# Hardware: a CPU, or one GPU.
model: smollm2
run:
  steps: 32
rollout:
  prompts: 16
  samples: 16
  max_tokens: 2 # A space and a digit.
optimizer:
  lr: 3.0e-5
  schedule: linear
checkpoint:
  every: 16
