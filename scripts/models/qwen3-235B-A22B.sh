HF_MODEL=Qwen/Qwen3-235B-A22B
MODEL_ARGS=(
  --num-layers 94
  --hidden-size 4096
  --ffn-hidden-size 12288
  --num-attention-heads 64
  --group-query-attention
  --num-query-groups 4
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
  --num-experts 128
  --moe-layer-freq 1
  --moe-ffn-hidden-size 1536
  --moe-router-topk 8
  --moe-router-score-function softmax
)
