# GRPO on SmolLM2-135M, with an agent of two turns that uses OpenAI's client: find the box, then count what is in it.
# Hardware: a CPU, or one GPU. It needs the `openai` extra.
model: smollm2
run:
  steps: 30
  mute: [cut_off] # Each turn has three tokens, and the answer comes first.
data:
  train: builtin:boxes
  eval: builtin:boxes-eval
  system: Answer briefly.
rollout:
  agent: tandem.agents.boxes:search
  prompts: 4
  samples: 8
  max_tokens: 64
reward:
  name: from_agent
optimizer:
  lr: 3.0e-5
checkpoint:
  every: 15
