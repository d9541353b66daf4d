"""A loopback stand-in for RunPod: the endpoint API, its queue and REST v2. Workers and pods are real processes."""

from tests.support.cloud.api import KEY, LOSE_REPLY, LOSE_REQUEST, QUEUE_ONLY_KEY, RunPod
from tests.support.cloud.machines import IMAGE

__all__ = ["IMAGE", "KEY", "LOSE_REPLY", "LOSE_REQUEST", "QUEUE_ONLY_KEY", "RunPod"]
