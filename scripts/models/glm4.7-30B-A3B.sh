HF_MODEL=zai-org/GLM-4.7-Flash
MODEL_ARGS=(
  --num-layers 47
  --hidden-size 2048
  --ffn-hidden-size 10240
  --num-attention-heads 20
  --num-query-groups 20
  --kv-channels 256
  --vocab-size 154880
  --max-position-embeddings 202752
  --untie-embeddings-and-output-weights
  --qk-layernorm
  --multi-latent-attention
  --q-lora-rank 768
  --swiglu
  --disable-bias-linear
  --normalization RMSNorm
  --norm-epsilon 1e-5
  --kv-lora-rank 512
  --qk-head-dim 192
  --qk-pos-emb-head-dim 64
  --v-head-dim 256
  --position-embedding-type rope
  --rotary-base 1000000
  --num-experts 64
  --moe-ffn-hidden-size 1536
  --moe-shared-expert-intermediate-size 1536
  --moe-router-topk 4
  --moe-router-score-function sigmoid
  --moe-router-pre-softmax
  --moe-router-enable-expert-bias
  --moe-router-topk-scaling-factor 1.8
  --moe-router-num-groups 1
  --moe-router-group-topk 1
  --moe-layer-freq '[0]*1+[1]*46'
)
MODEL_CONFIG='{"model_type": "glm4_moe_lite"}'
