HF_MODEL=google/gemma-3-1b-it
MODEL_ARGS=(
  --num-layers 26
  --hidden-size 1152
  --ffn-hidden-size 6912
  --num-attention-heads 4
  --group-query-attention
  --num-query-groups 1
  --kv-channels 256
  --vocab-size 262144
  --max-position-embeddings 32768
  --qk-layernorm
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --apply-layernorm-1p
  --post-self-attn-layernorm
  --post-mlp-layernorm
  --position-embedding-type rope
  --rotary-base 1000000
)
MODEL_CONFIG='{"model_type": "gemma3_text", "sliding_window": 512}'
