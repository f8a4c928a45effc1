# GSPO on Qwen3-30B-A3B, with DAPO-Math-17k. A ratio per sample is steadier than one per token where experts change.
# Hardware: four nodes of 8 H100s, half of them for the servers. On others, give --cluster.hardware and .nodes.
model: qwen3-30B-A3B
run:
  steps: 300
data:
  train: open-r1/DAPO-Math-17k-Processed:en:train
  label_key: solution
  system: Reason step by step, and put the final answer in \boxed{}.
  max_tokens: 2048
rollout:
  prompts: 128
  samples: 8
  max_tokens: 16384
  tp: 4
reward:
  name: math
algorithm:
  name: gspo
  dynamic_sampling: true
  overlong: 0.2
optimizer:
  lr: 1.0e-6
  updates: 4
  warmup_steps: 10
  weight_decay: 0.1
  beta2: 0.98
eval:
  every: 20
  sets:
    aime24: {data: "HuggingFaceH4/aime_2024", prompt_key: problem, label_key: answer, samples: 16}
cluster:
  hardware: H100
  nodes: 4
