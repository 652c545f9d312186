"""The routes that lensvllm adds to a vLLM server."""
