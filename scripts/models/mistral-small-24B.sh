HF_MODEL=mistralai/Mistral-Small-24B-Instruct-2501
MODEL_ARGS=(
  --num-layers 40
  --hidden-size 5120
  --ffn-hidden-size 32768
  --num-attention-heads 32
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 131072
  --max-position-embeddings 32768
  --untie-embeddings-and-output-weights
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --position-embedding-type rope
  --rotary-base 100000000
)
MODEL_CONFIG='{"model_type": "mistral", "sliding_window": null}'
