HF_MODEL=mistralai/Mistral-7B-Instruct-v0.3
MODEL_ARGS=(
  --num-layers 32
  --hidden-size 4096
  --ffn-hidden-size 14336
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 32768
  --max-position-embeddings 32768
  --untie-embeddings-and-output-weights
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --position-embedding-type rope
  --rotary-base 1000000
)
MODEL_CONFIG='{"model_type": "mistral", "sliding_window": null}'
