MODEL_ARGS=(
  --num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --vocab-size 320
  --num-attention-heads 4 --group-query-attention --num-query-groups 2
  --swiglu --disable-bias-linear --add-qkv-bias --use-rotary-position-embeddings
  --normalization "RMSNorm" --norm-epsilon 1e-6 --rotary-base "${ROPE_BASE:-10000}"
)
