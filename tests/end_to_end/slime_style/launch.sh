#!/bin/bash
# A launch script as slime's users write them. It needs $TANDEM, and a Ray head.
set -e
source scripts/models/tiny-qwen.sh

FILES=(--hf-checkpoint "$HOME/models/tiny" --ref-load "$HOME/tiny_torch_dist" --load "$PWD/out" --save "$PWD/out"
  --save-interval 2 --save-hf "$PWD/hf/{rollout_id}")
ROLLOUT=(--prompt-data "$PWD/train.jsonl@[0:12]" --input-key prompt --label-key label --apply-chat-template
  --rollout-shuffle --custom-rm-path hooks.reward --reward-key score --num-rollout 6 --rollout-batch-size 2
  --n-samples-per-prompt 4 --rollout-max-response-len 10 --rollout-temperature 0.7 --global-batch-size 8 --balance-data)
EVAL=(--eval-interval 3 --eval-prompt-data few "$PWD/train.jsonl@[12:]" --n-samples-per-eval-prompt 2 --eval-top-p 0.7)
SPEED=(--tensor-model-parallel-size 1 --sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 1
  --expert-model-parallel-size 1 --expert-tensor-parallel-size 1 --recompute-granularity full --recompute-method uniform
  --recompute-num-layers 1 --use-dynamic-batch-size --max-tokens-per-gpu 256)
LOSS=(--advantage-estimator grpo --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl --entropy-coef 0.00
  --eps-clip 0.2 --eps-clip-high 0.28)
ADAM=(--optimizer adam --lr 1e-3 --lr-decay-style constant --weight-decay 0 --adam-beta1 0.9 --adam-beta2 0.999)
OTHER=(--rollout-num-gpus-per-engine 1 --sglang-mem-fraction-static 0.7 --attention-dropout 0.0 --hidden-dropout 0.0
  --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash)

ray job submit --runtime-env-json="{\"env_vars\": {\"PYTHONPATH\": \"$PWD\", \"CUDA_DEVICE_MAX_CONNECTIONS\": \"1\"}}" \
  -- python3 "$TANDEM/train.py" --actor-num-nodes 1 --actor-num-gpus-per-node 1 --colocate \
  "${MODEL_ARGS[@]}" "${FILES[@]}" "${ROLLOUT[@]}" "${EVAL[@]}" "${SPEED[@]}" "${LOSS[@]}" "${ADAM[@]}" "${OTHER[@]}"
