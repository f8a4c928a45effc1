# GRPO on SmolLM2-135M, with a built-in task: "4 eggs, 2 keys, 3 books. How many keys?"
# Hardware: a CPU, or one GPU.
# A run that gives no data.train starts from these settings.
model: smollm2
run:
  steps: 24
  mute: [cut_off] # The answer comes first, and what follows it is not needed.
data:
  train: builtin:lookup
  eval: builtin:lookup-eval
rollout:
  prompts: 4
  samples: 8
  max_tokens: 8
reward:
  name: first_number
optimizer:
  lr: 3.0e-5
checkpoint:
  every: 12
