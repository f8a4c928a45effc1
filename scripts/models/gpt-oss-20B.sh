HF_MODEL=openai/gpt-oss-20b
MODEL_ARGS=(
  --num-layers 24
  --hidden-size 2880
  --ffn-hidden-size 2880
  --num-attention-heads 64
  --group-query-attention
  --num-query-groups 8
  --kv-channels 64
  --vocab-size 201088
  --max-position-embeddings 131072
  --add-qkv-bias
  --untie-embeddings-and-output-weights
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --softmax-type learnable
  --activation-func-clamp-value 7
  --position-embedding-type yarn
  --rotary-base 150000
  --rotary-scaling-factor 32
  --num-experts 32
  --moe-ffn-hidden-size 2880
  --moe-router-topk 4
  --moe-router-score-function softmax
  --moe-layer-freq 1
)
MODEL_CONFIG='{
  "model_type": "gpt_oss",
  "rope_scaling": {"factor": 32.0, "original_max_position_embeddings": 4096, "rope_type": "yarn", "truncate": false}
}'
