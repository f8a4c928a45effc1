# DPO on SmolLM2-135M, with generated pairs: the right count against another count from the same question.
# Hardware: a CPU, or one GPU.
model: smollm2
run:
  steps: 24
data:
  train: builtin:lookup-pairs
  eval: builtin:lookup-pairs-eval
rollout:
  prompts: 16
algorithm:
  name: dpo
optimizer:
  lr: 3.0e-5
