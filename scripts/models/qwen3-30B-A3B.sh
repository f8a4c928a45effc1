HF_MODEL=Qwen/Qwen3-30B-A3B
MODEL_ARGS=(
  --num-layers 48
  --hidden-size 2048
  --ffn-hidden-size 6144
  --num-attention-heads 32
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
  --moe-ffn-hidden-size 768
  --moe-router-topk 8
  --moe-router-score-function softmax
)
