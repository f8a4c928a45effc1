HF_MODEL=Qwen/Qwen3.5-122B-A10B
MODEL_ARGS=(
  --num-layers 48
  --hidden-size 3072
  --ffn-hidden-size 512
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 2
  --kv-channels 256
  --vocab-size 248320
  --max-position-embeddings 262144
  --untie-embeddings-and-output-weights
  --qk-layernorm
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --apply-layernorm-1p
  --attention-output-gate
  --position-embedding-type rope
  --rotary-percent 0.25
  --rotary-base 10000000
  --linear-num-key-heads 16
  --linear-num-value-heads 64
  --linear-key-head-dim 128
  --linear-value-head-dim 128
  --linear-conv-kernel-dim 4
  --num-experts 256
  --moe-shared-expert-gate
  --moe-ffn-hidden-size 1024
  --moe-shared-expert-intermediate-size 1024
  --moe-router-topk 8
  --moe-router-score-function softmax
  --moe-layer-freq 1
)
MODEL_CONFIG='{
  "model_type": "qwen3_5_moe",
  "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 3072}
}'
