"""What lensvllm does to vLLM in an API server. `lensvllm/server/` has the routes."""
