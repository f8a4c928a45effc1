HF_MODEL=Qwen/Qwen3-14B
MODEL_ARGS=(
  --num-layers 40
  --hidden-size 5120
  --ffn-hidden-size 17408
  --num-attention-heads 40
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 151936
  --max-position-embeddings 40960
  --swiglu
  --disable-bias-linear
  --qk-layernorm
  --untie-embeddings-and-output-weights
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --position-embedding-type rope
  --rotary-base 1000000
)
