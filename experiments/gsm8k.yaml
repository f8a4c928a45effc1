# GRPO on Qwen2.5-0.5B-Instruct, with GSM8K (Cobbe et al., OpenAI, MIT licence).
# Hardware: one GPU of 24 GB or more.
model: qwen
run:
  steps: 200
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  prompt_key: question
  label_key: answer
  system: Solve the problem step by step, and put the final answer in \boxed{}.
  max_tokens: 512
rollout:
  prompts: 32
  samples: 8
  max_tokens: 512
reward:
  name: math
optimizer:
  lr: 2.0e-6
eval:
  every: 20
