HF_MODEL=zai-org/GLM-4.5-Air
MODEL_ARGS=(
  --num-layers 46
  --hidden-size 4096
  --ffn-hidden-size 10944
  --num-attention-heads 96
  --group-query-attention
  --num-query-groups 8
  --kv-channels 128
  --vocab-size 151552
  --max-position-embeddings 131072
  --add-qkv-bias
  --untie-embeddings-and-output-weights
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --position-embedding-type rope
  --rotary-percent 0.5
  --rotary-base 1000000
  --num-experts 128
  --moe-ffn-hidden-size 1408
  --moe-shared-expert-intermediate-size 1408
  --moe-router-topk 8
  --moe-router-score-function sigmoid
  --moe-router-pre-softmax
  --moe-router-enable-expert-bias
  --moe-router-topk-scaling-factor 1
  --moe-router-num-groups 1
  --moe-router-group-topk 1
  --moe-layer-freq '[0]*1+[1]*45'
)
MODEL_CONFIG='{"model_type": "glm4_moe", "attention_bias": true, "use_qk_norm": false}'
