# On-policy distillation of SmolLM2-135M from one that has learned the built-in lookup task, with no reward.
# Hardware: a CPU, or three GPUs. The teacher is the result of `tandem run lookup`, so run that first.
model: smollm2
run:
  steps: 24
rollout:
  prompts: 8
  samples: 4
  max_tokens: 3
algorithm:
  name: distill
teacher:
  model: ./runs/lookup/hf
optimizer:
  lr: 3.0e-5
