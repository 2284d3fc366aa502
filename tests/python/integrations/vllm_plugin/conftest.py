"""Importing vLLM changes torch's settings, so these tests have a run of their own."""

import os

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ.pop("FLY_TORCH_VLLM", None)
# On a CPU with AMX, vLLM would repack with an op that its makers' wheel lacks.
os.environ["VLLM_CPU_INT4_W4A8"] = "0"
