HF_MODEL=Qwen/Qwen3.5-27B
MODEL_ARGS=(
  --num-layers 64
  --hidden-size 5120
  --ffn-hidden-size 17408
  --num-attention-heads 24
  --group-query-attention
  --num-query-groups 4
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
  --linear-num-value-heads 48
  --linear-key-head-dim 128
  --linear-value-head-dim 128
  --linear-conv-kernel-dim 4
)
MODEL_CONFIG='{
  "model_type": "qwen3_5",
  "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 5120}
}'
