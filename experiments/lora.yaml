# GRPO with a LoRA adapter on SmolLM2-135M, with the built-in lookup task.
# Hardware: a CPU, or one GPU.
model: smollm2
run:
  steps: 24
lora:
  rank: 16
optimizer:
  lr: 3.0e-4 # An adapter wants about ten times the rate of full training.
