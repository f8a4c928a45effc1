HF_MODEL=Qwen/Qwen2.5-14B-Instruct
MODEL_ARGS=(
  --num-layers 48
  --hidden-size 5120
  --ffn-hidden-size 13824
  --num-attention-heads 40
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 152064
  --max-position-embeddings 32768
  --swiglu
  --disable-bias-linear
  --add-qkv-bias
  --untie-embeddings-and-output-weights
  --normalization RMSNorm
  --norm-epsilon 1e-6
  --position-embedding-type rope
  --rotary-base 1000000
)
