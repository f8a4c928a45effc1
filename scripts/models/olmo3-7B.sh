HF_MODEL=allenai/Olmo-3-1025-7B
MODEL_ARGS=(
  --num-layers 32
  --hidden-size 4096
  --ffn-hidden-size 11008
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 32
  --kv-channels 128
  --vocab-size 100278
  --max-position-embeddings 65536
  --untie-embeddings-and-output-weights
  --qk-layernorm
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --post-self-attn-layernorm
  --post-mlp-layernorm
  --position-embedding-type yarn
  --rotary-base 500000
  --rotary-scaling-factor 8
)
MODEL_CONFIG='{
  "model_type": "olmo3",
  "rope_scaling": {"factor": 8.0, "original_max_position_embeddings": 8192, "rope_type": "yarn"}
}'
