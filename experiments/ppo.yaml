# PPO with a critic on SmolLM2-135M, with the built-in lookup task.
# Hardware: a CPU, or one GPU.
model: smollm2
run:
  steps: 28
rollout:
  prompts: 16 # The critic is the baseline, so a prompt needs no large group.
  samples: 2
  max_tokens: 3
algorithm:
  name: ppo
critic:
  lr: 1.0e-4
  warmup_steps: 3
optimizer:
  lr: 3.0e-5
