# GRPO over several turns, on Qwen2.5-0.5B-Instruct with a calculator: "What is 317 * 482 + 906?"
# Hardware: one GPU. On a CPU, run `sft` first and add --model runs/sft/hf.
model: qwen
run:
  steps: 8
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic-eval
rollout:
  agent: tandem.agents.calculator:solve
  prompts: 4
  samples: 4
  max_tokens: 160
reward:
  name: math
optimizer:
  lr: 5.0e-6
