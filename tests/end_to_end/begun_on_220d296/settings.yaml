model: ./model
run: {dir: run, steps: 7, deterministic: true}
data: {train: train.jsonl, eval: "train.jsonl@[14:]", shuffle: false}
reward: {name: "grade.py:reward", add: {"grade.py:likeliest": 0.1}}
rollout: {agent: "agent.py:solve", prompts: 2, samples: 4, max_tokens: 100, temperature: 0.7}
algorithm: {kl: 0.1}
optimizer: {lr: 0.01}
checkpoint: {every: 3}
