HF_MODEL=meta-llama/Llama-3.1-70B-Instruct
MODEL_ARGS=(
  --num-layers 80
  --hidden-size 8192
  --ffn-hidden-size 28672
  --num-attention-heads 64
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 128256
  --max-position-embeddings 131072
  --swiglu
  --disable-bias-linear
  --untie-embeddings-and-output-weights
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --position-embedding-type rope
  --rotary-base 500000
  --use-rope-scaling
  --rotary-scaling-factor 8
)
