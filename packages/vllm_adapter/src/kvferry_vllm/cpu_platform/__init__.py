"""A vLLM platform that runs the official CUDA wheel on a CPU, with torch alone."""

# With these, vLLM reports no usage and binds to loopback instead of probing for a route out.
LOCAL_ONLY_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# What `get_name()` of the dense attention backend returns.
ATTENTION_BACKEND_NAME = "KVFERRY_TORCH"
