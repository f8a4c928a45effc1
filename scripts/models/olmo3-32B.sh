HF_MODEL=allenai/Olmo-3-32B-Think
MODEL_ARGS=(
  --num-layers 64
  --hidden-size 5120
  --ffn-hidden-size 27648
  --num-attention-heads 40
  --group-query-attention
  --num-query-groups 8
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
