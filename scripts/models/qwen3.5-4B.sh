HF_MODEL=Qwen/Qwen3.5-4B
MODEL_ARGS=(
  --num-layers 32
  --hidden-size 2560
  --ffn-hidden-size 9216
  --num-attention-heads 16
  --group-query-attention
  --num-query-groups 4
  --kv-channels 256
  --vocab-size 248320
  --max-position-embeddings 262144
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
  --linear-num-value-heads 32
  --linear-key-head-dim 128
  --linear-value-head-dim 128
  --linear-conv-kernel-dim 4
)
MODEL_CONFIG='{
  "model_type": "qwen3_5",
  "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
}'
