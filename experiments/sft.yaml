# SFT that teaches SmolLM2-135M to call a calculator, from built-in conversations.
# Hardware: a CPU, or one GPU.
# Its steps, batch and rate suit only this toy task. docs/data.md#sft has a command for your own conversations.
model: smollm2
run:
  steps: 16
data:
  train: builtin:arithmetic-talks
  eval: builtin:arithmetic-talks-eval@[:8]
rollout:
  prompts: 4
algorithm:
  name: sft
optimizer:
  lr: 2.0e-4
  schedule: cosine
  warmup_steps: 2
