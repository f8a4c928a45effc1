# DAPO on Qwen3-4B, with DAPO-Math-17k (ByteDance Seed and Tsinghua AIR, as Open R1 deduplicated it).
# Hardware: one node of 8 H100s. On others, give --cluster.hardware.
model: qwen3-4B
run:
  steps: 300
data:
  train: open-r1/DAPO-Math-17k-Processed:en:train
  label_key: solution
  system: Reason step by step, and put the final answer in \boxed{}.
  max_tokens: 2048
rollout:
  prompts: 64
  samples: 8
  max_tokens: 16384
  colocate: true
reward:
  name: math
algorithm:
  name: dapo
  tis: 2
optimizer:
  lr: 1.0e-6
  updates: 2
  warmup_steps: 10
  weight_decay: 0.1
  beta2: 0.98
eval:
  every: 20
  sets:
    aime24: {data: "HuggingFaceH4/aime_2024", prompt_key: problem, label_key: answer, samples: 16}
    math500: {data: "HuggingFaceH4/MATH-500", prompt_key: problem, label_key: answer, temperature: 0.6}
cluster:
  hardware: H100
